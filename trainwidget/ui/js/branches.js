import { button, element, setText } from "./dom.js";
import { stepText } from "./format.js";

/** @param {string} color */
export function colorSample(color, dashed = false) {
  const made = element("span", dashed ? "tw-swatch tw-dashed" : "tw-swatch");
  made.style.color = color;
  return made;
}

/** What a rewind to that step costs, as a sentence, or nothing. @param {Facts} run @param {number} step */
export function retrainingText({ snapshots, stepSeconds }, step) {
  const steps = step - (snapshots.filter((each) => each <= step).at(-1) ?? step);
  const seconds = Math.round(steps * stepSeconds);
  const time = seconds < 90 ? `${seconds} s` : `${stepText(seconds / 60)} min`;
  const cost = seconds ? `, in about ${time}` : stepSeconds ? ", in under a second" : "";
  return steps ? ` It retrains ${stepText(steps)} step${steps > 1 ? "s" : ""}${cost}.` : "";
}

/** Tells when Undo is about to be pressed. @param {HTMLElement} root @param {(on: boolean) => void} changed @param {AbortSignal} signal */
export function watchUndo(root, changed, signal) {
  for (const name of ["pointerover", "pointerout", "focusin", "focusout", "click"])
    root.addEventListener(
      name,
      ({ target }) => {
        if (target instanceof Element && target.closest(".tw-undo"))
          changed(name === "pointerover" || name === "focusin");
      },
      { capture: true, signal },
    );
}

/** A row for each branch. Rows are kept while a run trains, so that a click and the focus hold. */
export class BranchesPane {
  head = element("thead");
  body = element("tbody");
  root = element("div", "tw-pane tw-branches", element("table", "", this.head, this.body));
  /** @type {BranchRow[]} */
  shown = [];
  shape = "";

  /** @param {(message: object) => void} send */
  constructor(send) {
    this.send = send;
  }

  /** @param {BranchRow[]} branches */
  show(branches) {
    if (branches === this.shown) return;
    this.shown = branches;
    const columns = [...new Set(branches.flatMap((each) => Object.keys(each.cells)))];
    const shape = JSON.stringify([columns, branches.length]);
    if (shape !== this.shape) this.build(columns);
    this.shape = shape;
    branches.forEach(({ name, color, current, obstacle, cells }, index) => {
      const row = this.body.rows[index];
      const choice = /** @type {HTMLElement} */ (row.cells[0].firstChild);
      const [sample, label] = /** @type {HTMLElement[]} */ ([...choice.children]);
      sample.style.color = color;
      setText(label, name);
      choice.setAttribute("aria-current", String(current));
      choice.setAttribute("aria-disabled", String(current || obstacle !== null));
      row.title = current ? "The current branch" : (obstacle ?? "Switch to this branch");
      columns.forEach((column, i) => setText(row.cells[i + 1], cells[column] ?? ""));
    });
  }

  /** @param {string[]} columns */
  build(columns) {
    const names = ["branch", ...columns].map((name) =>
      element("th", "", ...name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")])),
    );
    this.head.replaceChildren(element("tr", "", ...names));
    const rows = this.shown.map((_, index) => {
      const choice = button("", "tw-branch", () => {});
      choice.append(colorSample(""), element("span"));
      const row = element("tr", "", element("td", "", choice), ...columns.map(() => element("td")));
      row.addEventListener("click", (event) => {
        const { name, current, obstacle } = this.shown[index];
        if (!current && !obstacle && event.detail < 2) this.send({ type: "switch", name });
      });
      return row;
    });
    this.body.replaceChildren(...rows);
  }
}
