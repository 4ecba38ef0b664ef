import { button, element, setShown, setText } from "./dom.js";

const BY_TEXT = new Intl.Collator("en", { numeric: true });

/** A row for each run. A heading sorts them, and a row hides or shows its run's curves. */
export class RunTable {
  head = element("tr");
  body = element("tbody");
  all = element("input");
  root = element(
    "div",
    "tw-pane tw-runs",
    element("table", "", element("thead", "", this.head), this.body),
  );
  cue = element("div", "tw-aside tw-cue tw-hidden");
  /** @type {RunRow[]} */
  runs = [];
  /** @type {{root: HTMLTableRowElement, box: HTMLInputElement}[]} */
  rows = [];
  /** @type {string[]} */
  columns = [];
  /** By the name of a column, or by the run's with "". @type {{by: string, down: boolean} | null} */
  order = null;
  /** The run under the pointer. */
  pointed = -1;

  /** @param {() => void} changed */
  constructor(changed) {
    this.changed = changed;
    this.all.type = "checkbox";
    this.all.setAttribute("aria-label", "Show all runs");
    this.all.addEventListener("change", () => {
      for (const { box } of this.rows) box.checked = this.all.checked;
      this.toggled();
    });
    this.root.addEventListener("scroll", () => this.tellOfRest());
    const sizes = new ResizeObserver(() => requestAnimationFrame(() => this.tellOfRest()));
    for (const each of [this.root, this.body]) sizes.observe(each);
  }

  /** Many systems show no scroll bar until one scrolls. */
  tellOfRest() {
    const { bottom, right } = this.root.getBoundingClientRect();
    const rows = [...this.body.rows].filter((each) => each.getBoundingClientRect().bottom > bottom);
    const columns = [...this.head.cells].filter(
      (each) => each.getBoundingClientRect().right > right + 8,
    );
    /** @param {Element[]} cut @param {string} noun @param {string} arrow */
    const words = ({ length }, noun, arrow) =>
      length ? [`${length} more ${noun}${length > 1 ? "s" : ""} ${arrow}`] : [];
    setText(this.cue, [...words(rows, "run", "↓"), ...words(columns, "column", "→")].join(" · "));
    const { scrollHeight, clientHeight, scrollWidth, clientWidth } = this.root;
    setShown(this.cue, scrollHeight > clientHeight + 1 || scrollWidth > clientWidth + 1);
  }

  /** @param {number} index */
  isShown(index) {
    return this.rows[index]?.box.checked ?? false;
  }

  /** Rows stay the same elements, so that a live run takes away no focus. @param {Compared} frame */
  apply({ columns, figures, rows }) {
    if (this.runs.some(({ name }, index) => name !== rows[index]?.name)) {
      this.rows = [];
      this.body.replaceChildren();
    }
    this.runs = rows;
    if (JSON.stringify(columns) !== JSON.stringify(this.columns)) {
      this.columns = columns;
      const [first, ...rest] = ["", ...columns].map((name) => this.heading(name));
      first.prepend(this.all);
      this.head.replaceChildren(first, ...rest);
    }
    rows.forEach(({ cells }, index) => {
      const { root } = (this.rows[index] ??= this.row(index));
      while (root.cells.length > cells.length + 1) root.deleteCell(-1);
      cells.forEach(([text], column) => {
        const cell = root.cells[column + 1] ?? root.insertCell();
        setText(cell, text);
        cell.title = text.length > 20 ? text : "";
        cell.classList.toggle("tw-figure", column < figures);
      });
    });
    this.sort();
    this.toggled();
  }

  /** @param {string} by */
  heading(by) {
    const sort = button(by || "run", "tw-sort", () => {
      this.order = { by, down: this.order?.by === by && !this.order.down };
      this.sort();
    });
    return element("th", "", sort);
  }

  /** @param {number} index */
  row(index) {
    const { name, color } = this.runs[index];
    const box = Object.assign(element("input"), { type: "checkbox", checked: true });
    box.style.accentColor = color;
    box.setAttribute("aria-label", `Show ${name}`);
    const root = element("tr", "", Object.assign(element("td", "", box, name), { title: name }));
    root.addEventListener("click", (event) => {
      if (event.target !== box) box.checked = !box.checked;
      this.toggled();
    });
    /** @param {number} pointed */
    const point = (pointed) => () => {
      this.pointed = pointed;
      this.changed();
    };
    root.addEventListener("pointerenter", point(index));
    root.addEventListener("pointerleave", point(-1));
    return { root, box };
  }

  toggled() {
    const shown = this.rows.filter(({ box }) => box.checked).length;
    this.all.checked = shown === this.rows.length;
    this.all.indeterminate = shown > 0 && !this.all.checked;
    for (const { root, box } of this.rows) root.classList.toggle("tw-off", !box.checked);
    this.changed();
  }

  /** Numbers come before texts, and empty cells last, whichever way it goes. */
  sort() {
    const { order } = this;
    const column = order ? this.columns.indexOf(order.by) : -1;
    const indices = [...this.runs.keys()];
    if (order) {
      const cells = this.runs.map((run) => run.cells[column] ?? [run.name, null]);
      const ranks = cells.map(([text, value]) => (value !== null ? 0 : text === "–" ? 2 : 1));
      /** @param {number} a @param {number} b */
      const compare = (a, b) =>
        Number(cells[a][1]) - Number(cells[b][1]) || BY_TEXT.compare(cells[a][0], cells[b][0]);
      indices.sort((a, b) => ranks[a] - ranks[b] || (order.down ? compare(b, a) : compare(a, b)));
    }
    [...this.head.cells].forEach((cell, place) => {
      if (order && place === column + 1)
        cell.setAttribute("aria-sort", order.down ? "descending" : "ascending");
      else cell.removeAttribute("aria-sort");
    });
    const roots = indices.map((index) => this.rows[index].root);
    if (roots.some((root, place) => root !== this.body.rows[place]))
      this.body.replaceChildren(...roots);
  }
}
