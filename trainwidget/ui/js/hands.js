const HAND = '[class*="tw-hand-"]';
const KEY_HOLD_MS = 1500;
const OUR_KEYS = /^(Enter| |Escape|Home|End|Page(Up|Down)|Arrow\w+|[-+=])$/;

/** Only the buttons that are made to be pressed again and again take it. @param {MouseEvent} event */
function dropSecondClick(event) {
  const pressed = event.target instanceof Element && event.target.closest("button:not(.tw-again)");
  if (event.detail > 1 && pressed) event.stopPropagation();
}

/** Tells which ipywidgets the user's hand is on, so that the kernel leaves those alone. */
export class Hands {
  /** @type {Record<string, string | undefined>} */
  on = {};
  keyTimer = 0;

  /** @param {HTMLElement} root @param {() => void} changed @param {AbortSignal} signal */
  constructor(root, changed, signal) {
    this.root = root;
    this.changed = changed;
    const options = { capture: true, signal };
    const slider = `.tw-slider${HAND}`;
    // A hover counts: it comes early enough for the kernel to have stopped when the press comes.
    root.addEventListener(
      "pointerover",
      (event) => this.set("hover", event.target, slider),
      options,
    );
    root.addEventListener(
      "pointerleave",
      (event) => event.target === root && this.set("hover"),
      options,
    );
    root.addEventListener(
      "pointerdown",
      (event) => this.set("press", event.target, slider),
      options,
    );
    addEventListener("pointerup", () => this.set("press"), options);
    addEventListener("pointercancel", () => this.set("press"), options);
    root.addEventListener("focusin", (event) => this.focus(event.target), options);
    root.addEventListener("focusout", () => this.set("focus"), options);
    addEventListener("keydown", (event) => this.key(event, slider), options);
    root.addEventListener("click", dropSecondClick, options);
  }

  names() {
    return [...new Set(Object.values(this.on).filter(Boolean))].sort();
  }

  /** @param {string} how @param {EventTarget | null} [target] */
  set(how, target, selector = HAND) {
    const before = String(this.names());
    const widget = target instanceof Element ? target.closest(selector) : null;
    this.on[how] = widget?.className.match(/tw-hand-\w+/)?.[0];
    if (String(this.names()) !== before) this.changed();
  }

  /** @param {EventTarget | null} target */
  focus(target) {
    this.label();
    this.set("focus", target, `.tw-number${HAND}`);
  }

  /** @param {KeyboardEvent} event @param {string} slider */
  key(event, slider) {
    if (!(event.target instanceof Element) || !this.root.contains(event.target)) return;
    // JupyterLab would take Enter and the arrows for the notebook. Shift+Enter stays its own.
    const plain = !event.ctrlKey && !event.metaKey && (!event.shiftKey || event.key === "+");
    this.root.toggleAttribute("data-lm-suppress-shortcuts", plain && OUR_KEYS.test(event.key));
    this.set("key", event.target, slider);
    clearTimeout(this.keyTimer);
    this.keyTimer = setTimeout(() => this.set("key"), KEY_HOLD_MS);
  }

  /** ipywidgets names an input only by its description, which cannot hold a user's text safely. */
  label() {
    for (const field of this.root.querySelectorAll(".tw-field")) {
      const name = field.querySelector(".tw-label")?.textContent?.trim() ?? "";
      for (const input of field.querySelectorAll(
        "input, select, [role=slider], .ui-slider-handle",
      )) {
        if (input.getAttribute("aria-label") !== name) input.setAttribute("aria-label", name);
      }
    }
  }
}
