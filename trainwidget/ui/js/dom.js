/**
 * An element. Strings among its children become text, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} [classes]
 * @param {...(Node | string)} children
 */
export function element(tag, classes = "", ...children) {
  const made = document.createElement(tag);
  if (classes) made.className = classes;
  made.append(...children);
  return made;
}

/** @param {string} name @param {string} classes @param {(event: MouseEvent) => void} click */
export function button(name, classes, click) {
  const made = element("button", classes, name);
  made.type = "button";
  made.addEventListener("click", click);
  return made;
}

/**
 * Leaves the page alone when the text is the same, which saves a layout.
 * @param {HTMLElement} target @param {string} text
 */
export function setText(target, text) {
  if (target.textContent === text) return;
  // A new node would make the browser match style rules again.
  if (target.firstChild instanceof Text && text) target.firstChild.data = text;
  else target.textContent = text;
}

/** @param {HTMLElement} target @param {boolean} shown */
export function setShown(target, shown) {
  target.classList.toggle("tw-hidden", !shown);
}
