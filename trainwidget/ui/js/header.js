import { element, setShown, setText } from "./dom.js";
import { clamp } from "./scale.js";

const PACE_MS = 500;
const TROUBLES = {
  "": "",
  silent:
    "The kernel is not answering: it is busy, at a breakpoint, or out of reach. This is the last it sent.",
  gone: "The kernel is gone, so this is the last that was seen of the run.",
};

/** The status line and the phase bar. */
export class Header {
  state = element("span", "tw-state", "Connecting");
  position = element("span", "tw-position");
  pace = element("span", "tw-pace");
  bar = element("div", "tw-phases");
  lost = element("div", "tw-message tw-warning tw-lost tw-hidden");
  announcer = element("div", "tw-announcer");
  root = element(
    "div",
    "tw-header",
    element("div", "tw-status", this.state, this.position, this.pace),
    this.bar,
    this.lost,
    this.announcer,
  );
  /** @type {Phase[]} */
  phases = [];
  /** @type {HTMLElement[]} */
  fills = [];
  paced = 0;
  announced = "";

  constructor() {
    this.announcer.setAttribute("aria-live", "polite");
    this.bar.setAttribute("role", "list");
    this.bar.setAttribute("aria-label", "Phases");
  }

  /** @param {Facts} run @param {keyof TROUBLES} trouble @param {boolean} [undoing] */
  show(run, trouble, undoing) {
    const halting = run.state === "running" && (run.halting || (trouble === "silent" && "waiting"));
    const state = trouble === "gone" ? "disconnected" : halting || run.state || "connecting";
    const name = state[0].toUpperCase() + state.slice(1) + (state === halting ? "…" : "");
    setText(this.state, name);
    if (this.state.dataset.state !== state) this.state.dataset.state = state;
    const foretold = undoing && run.undo?.text;
    setText(this.position, foretold || run.position);
    setShown(this.pace, !foretold);
    // Numbers that change several times a second cannot be read.
    if (
      trouble ||
      halting ||
      run.state !== "running" ||
      performance.now() - this.paced > PACE_MS ||
      !this.pace.textContent
    ) {
      this.paced = performance.now();
      setText(this.pace, trouble ? "" : run.pace);
    }
    const cure = run.reopen ? `To see it as it is now: ${run.reopen}` : "Run the cell again.";
    setText(this.lost, TROUBLES[trouble] + (trouble === "gone" ? ` ${cure}` : ""));
    setShown(this.lost, trouble !== "");
    if (run.phases !== this.phases) this.buildBar(run.phases);
    const current = this.fillBar(run.step);
    const news = `${run.notice} ${TROUBLES[trouble]}`;
    // A run that stands still can be moved, by Step or Undo, with no change of state to be seen.
    const subject = `${state} ${run.state === "running" ? current : run.position} ${news}`;
    if (run.state && subject !== this.announced) {
      this.announced = subject;
      setText(this.announcer, `${name}: ${run.position}. ${news}`.trim());
    }
  }

  /** @param {Phase[]} phases */
  buildBar(phases) {
    this.phases = phases;
    const total = phases.reduce((sum, phase) => sum + (phase.steps ?? 0), 0) || 1;
    this.fills = phases.map(() => element("span", "tw-fill"));
    const segments = phases.map((phase, index) => {
      const name = element("span", "tw-phase-name", phases.length > 1 ? phase.name : "");
      const segment = element("div", "tw-phase", this.fills[index], name);
      segment.title = phase.hint;
      segment.setAttribute("role", "listitem");
      segment.style.flexGrow = String(
        100 * (phase.steps === null ? 0.15 : phase.steps / total) + 1,
      );
      segment.classList.toggle("tw-open", phase.steps === null && !phase.over);
      if (phase.start !== null && !phase.over) segment.setAttribute("aria-current", "step");
      return segment;
    });
    this.bar.replaceChildren(...segments);
    this.bar.classList.toggle("tw-single", phases.length === 1);
    setShown(this.bar, phases.length > 1 || phases.some((phase) => phase.steps !== null));
  }

  /** Returns the index of the current phase. @param {number} step */
  fillBar(step) {
    let current = -1;
    this.phases.forEach(({ start, steps, over }, index) => {
      if (start !== null) current = index;
      const passed = this.phases[index + 1]?.start != null || (over && !steps);
      const share = start === null ? 0 : passed || !steps ? 1 : clamp((step - start) / steps, 0, 1);
      this.fills[index].style.transform = `scaleX(${share.toFixed(3)})`;
    });
    return current;
  }
}
