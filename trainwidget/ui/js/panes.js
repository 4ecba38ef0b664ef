import { BranchesPane } from "./branches.js";
import { button, element, setShown, setText } from "./dom.js";
import { stepText } from "./format.js";
import { Store } from "./store.js";
import { SystemPane } from "./system.js";

const LISTED_EVENTS = 200;
const KEPT_EPOCHS = 500;
const KEPT_CHARACTERS = 20000;

/** Keeps a pane at its end through a change, unless the user has scrolled up. @param {HTMLElement} pane @param {() => void} change */
function following(pane, change) {
  const atEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
  change();
  if (atEnd) pane.scrollTop = pane.scrollHeight;
}

/** @param {"td" | "th"} tag @param {string[]} cells */
function tableRow(tag, cells) {
  return element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
}

/** A line for the last intervention, the chart's switches, and the panes. */
export class Panes {
  /** @type {string | null} */
  open = null;
  latest = element("span", "tw-latest");
  leftAlone = element("span");
  cure = element("code");
  untracked = element("div", "tw-untracked tw-aside tw-hidden", this.leftAlone, " ", this.cure);
  eventRows = element("tbody");
  epochHead = element("thead");
  epochRows = element("tbody");
  printed = element("pre");
  facts = element("div", "tw-aside tw-facts");
  code = element("pre", "tw-code");
  copy = button("Copy as Python", "tw-button", () => this.copyCode());
  copied = element("span", "tw-aside");
  branches = new BranchesPane((message) => this.send(message));
  system = new SystemPane();
  /** @type {Record<string, HTMLElement>} */
  panes = {
    Branches: this.branches.root,
    Events: element(
      "div",
      "tw-pane tw-events",
      element(
        "table",
        "",
        element("thead", "", tableRow("th", ["step", "event", "source"])),
        this.eventRows,
      ),
    ),
    Epochs: element(
      "div",
      "tw-pane tw-epochs",
      element("table", "", this.epochHead, this.epochRows),
    ),
    Output: element("div", "tw-pane tw-output", this.printed),
    System: this.system.root,
    More: element(
      "div",
      "tw-more",
      element("div", "tw-copy", this.copy, this.copied, this.facts),
      this.code,
    ),
  };
  /** @type {Record<string, HTMLElement>} */
  tabs = {};
  /** @type {RunEvent[]} */
  listed = [];
  /** @type {Epoch[]} */
  epochs = [];
  /** @type {string[]} */
  columns = [];
  /** @type {HTMLElement | undefined} */
  starred;
  read = 0;

  /**
   * @param {Options} options @param {HTMLElement[]} switches @param {() => void} changed
   * @param {(message: object) => void} [send]
   */
  constructor(options, switches, changed, send = () => {}) {
    this.send = send;
    if (!options.more) delete this.panes.More;
    for (const [name, pane] of Object.entries(this.panes)) {
      this.tabs[name] = button(name, `tw-tab tw-tab-${name.toLowerCase()}`, () => {
        this.select(this.open === name ? null : name);
        changed();
      });
      if (name !== "More") pane.tabIndex = 0;
    }
    this.select(null);
    setShown(this.tabs.Branches, false);
    this.copied.setAttribute("role", "status");
    const tabs = element("span", "tw-tabs", ...Object.values(this.tabs));
    this.footer = element(
      "div",
      "tw-footer",
      this.latest,
      element("span", "tw-switches", ...switches),
      tabs,
      this.untracked,
    );
    this.root = element("div", "tw-panes", ...Object.values(this.panes));
  }

  /** @param {string | null} open */
  select(open) {
    this.open = open;
    for (const [name, pane] of Object.entries(this.panes)) {
      this.tabs[name].setAttribute("aria-expanded", String(name === open));
      setShown(pane, name === open);
      pane.scrollTop = pane.scrollHeight;
    }
  }

  /** The parts of a frame that only the panes keep. @param {Frame} frame */
  apply({ number, epochs, output, code, system }) {
    if (number === 0) this.printed.textContent = "";
    if (epochs) following(this.panes.Epochs, () => this.addEpochs(epochs));
    if (output) following(this.panes.Output, () => this.addOutput(output));
    if (system) this.system.show(system);
    if (code) setText(this.copied, "");
  }

  /** @param {Store} store */
  show({ run, events }) {
    if (this.open === "Output") this.read = run.printed;
    this.tabs.Output.classList.toggle("tw-unread", run.printed > this.read);
    setShown(this.tabs.Branches, run.forked || this.open === "Branches");
    const { text = "", code = "" } = run.untracked ?? {};
    setShown(this.untracked, text !== "");
    setText(this.leftAlone, text);
    setText(this.cure, code);
    if (this.cure.title !== code) this.cure.title = code;
    const notable = events.filter(({ symbol, kind }) => symbol || kind === "reopen");
    const last = notable.at(-1) ?? events.at(-1);
    setText(this.latest, last ? `step ${stepText(last.step)} · ${last.text}` : "");
    if (this.open === "Events" && events !== this.listed) {
      this.listed = events;
      const rows = events
        .slice(-LISTED_EVENTS)
        .map((e) => tableRow("td", [stepText(e.step), e.text, e.source]));
      following(this.panes.Events, () => this.eventRows.replaceChildren(...rows));
    } else if (this.open === "Epochs") {
      const index = this.epochs.findIndex((row) => row.epoch === run.best?.epoch);
      const starred = this.epochRows.rows[index];
      if (starred !== this.starred) {
        this.starred?.classList.remove("tw-starred");
        (this.starred = starred)?.classList.add("tw-starred");
      }
    } else if (this.open === "Branches") {
      this.branches.show(run.branches);
    } else if (this.open === "More") {
      setText(this.facts, run.facts.join("\n"));
      setText(this.code, run.code);
      this.copy.disabled = !run.code;
    }
  }

  /** @param {Rows<Epoch>} news */
  addEpochs({ reset, rows }) {
    this.epochs = [...(reset ? [] : this.epochs), ...rows].slice(-KEPT_EPOCHS);
    const names = new Set([
      ...(reset ? [] : this.columns),
      ...rows.flatMap((row) => Object.keys(row.cells)),
    ]);
    const columns = [...names].sort((a, b) => Number(a === "seconds") - Number(b === "seconds"));
    const rebuild = reset || columns.length !== this.columns.length;
    this.columns = columns;
    if (rebuild) {
      this.epochHead.replaceChildren(tableRow("th", ["epoch", ...columns]));
      this.epochRows.replaceChildren();
    }
    for (const { epoch, cells } of rebuild ? this.epochs : rows) {
      this.epochRows.append(
        tableRow("td", [stepText(epoch), ...columns.map((name) => cells[name] ?? "")]),
      );
    }
    while (this.epochRows.rows.length > KEPT_EPOCHS) this.epochRows.deleteRow(0);
  }

  /** Drops colour codes, and what a progress bar has written over. @param {string} text */
  addOutput(text) {
    const all = (this.printed.textContent + text).replace(/\x1b\[[0-9;]*[A-Za-z]/g, "");
    const lines = all
      .split(/\r?\n/)
      .map((line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1));
    this.printed.textContent = lines.join("\n").slice(-KEPT_CHARACTERS);
  }

  async copyCode() {
    try {
      await navigator.clipboard.writeText(this.code.textContent ?? "");
      setText(this.copied, "Copied");
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection()?.selectAllChildren(this.code);
      setText(this.copied, "Selected: press Ctrl+C");
    }
  }
}
