import { axisMenu } from "./axis.js";
import { retrainingText } from "./branches.js";
import { Card } from "./card.js";
import { button, element, setShown, setText } from "./dom.js";
import { stepText } from "./format.js";
import { clamp } from "./scale.js";
import { Store } from "./store.js";
import { SweepCard } from "./sweep.js";

const DRAG_PIXELS = 5;
const SNAP_PIXELS = 4;
const NARROWEST = 4; // steps in a zoom

/**
 * @typedef {object} Actions
 * @property {() => void} redraw
 * @property {() => void} zoomed
 * @property {(message: object) => void} send
 * @property {(text: string) => void} announce
 */

/** @param {AxisName} x @returns {Lens} */
export function firstLens(x, smooth = true) {
  return { x, window: null, log: false, smooth, cursor: null, drag: null, rewind: null };
}

/** The cards, and what pointer and keyboard do on them: read, zoom and rewind. */
export class Charts {
  root = element("div", "tw-charts");
  /** What spans the dashboard's width, under the charts and the first view. */
  under = element("div", "tw-charts tw-under");
  undrawn = element("div", "tw-undrawn tw-aside tw-hidden");
  question = element("div");
  /** @type {Chart[]} */
  charts = [];
  /** @type {Card[]} */
  cards = [];
  /** @type {Card | null} */
  pointed = null;
  /** Where the button went down. @type {{pixel: number, step: number} | null} */
  press = null;

  /** @param {Store} store @param {Lens} lens @param {Options} options @param {Actions} actions */
  constructor(store, lens, options, actions) {
    this.store = store;
    this.lens = lens;
    this.options = options;
    this.actions = actions;
    this.unzoom = button("Show all", "tw-switch-button tw-hidden", () => this.zoom(null));
    this.axes = axisMenu(lens.x, (x) => {
      lens.x = x;
      this.zoom(null);
    });
    /** What a view puts in its footer. */
    this.switches = [
      this.unzoom,
      this.axes,
      this.toggle("Log scale", "log"),
      this.toggle("Smooth", "smooth"),
    ];
    this.sweep = new SweepCard(actions.redraw, (lr) => actions.send({ type: "set_lr", lr }));
    this.yes = button("Rewind", "tw-button tw-primary", () => {
      actions.send({ type: "rewind", step: lens.rewind });
      this.dismiss();
    });
    this.no = button("Cancel", "tw-button", () => this.dismiss());
    this.confirm = element(
      "div",
      "tw-confirm",
      this.question,
      element("div", "tw-choices", this.yes, this.no),
    );
    this.confirm.setAttribute("role", "dialog");
    this.confirm.setAttribute("aria-label", "Rewind");
    this.confirm.addEventListener("keydown", (event) => event.key === "Escape" && this.dismiss());
  }

  /** @param {string} name @param {"log" | "smooth"} key */
  toggle(name, key) {
    const made = button(name, "tw-switch-button", () => {
      this.lens[key] = !this.lens[key];
      made.setAttribute("aria-pressed", String(this.lens[key]));
      this.actions.redraw();
    });
    made.setAttribute("aria-pressed", String(this.lens[key]));
    return made;
  }

  show() {
    const { run } = this.store;
    if (run.charts !== this.charts) this.build(run.charts);
    this.sweep.show(run);
    // A run that has done nothing but sweep has no use for empty charts.
    const empty = !this.store.curves.length && run.sweep !== null && !this.sweep.dismissed;
    for (const card of this.cards) {
      setShown(card.root, !empty);
      card.paint(this.store, this.lens);
    }
    setShown(this.undrawn, run.undrawn !== "");
    setText(this.undrawn, run.undrawn);
    setShown(this.unzoom, this.lens.window !== null);
    this.axes.options[1].disabled = !run.hasEpochs;
  }

  write() {
    for (const card of this.cards) card.write(this.store, this.lens, card === this.pointed);
  }

  /** On the widest chart of a metric. The kernel spaces its frames by it. */
  stepsAPixel() {
    const [low, high] = this.lens.window ?? this.store.extent();
    const widths = this.cards.map((card) => (card.chart.strip ? 0 : card.surface.width));
    const widest = Math.max(0, ...widths);
    return widest && (high - low) / widest;
  }

  close() {
    for (const card of [...this.cards, this.sweep]) card.surface.close();
  }

  /** The rate's strip is wide and says little, so it keeps pace with the text. @param {boolean} all */
  follow(all) {
    for (const card of this.cards) if (all || !card.chart.strip) card.follow(this.store, this.lens);
  }

  /** @param {Chart[]} charts */
  build(charts) {
    const kept = new Map(this.cards.map((card) => [JSON.stringify(card.chart), card]));
    this.charts = charts;
    this.cards = charts.map((chart) => kept.get(JSON.stringify(chart)) ?? this.card(chart));
    for (const card of kept.values()) if (!this.cards.includes(card)) card.surface.close();
    this.cards.forEach((card, index) => (card.chart = charts[index]));
    /** @param {boolean} strip */
    const roots = (strip) => this.cards.filter((c) => c.chart.strip === strip).map((c) => c.root);
    this.root.replaceChildren(...roots(false));
    this.under.replaceChildren(...roots(true), this.sweep.root, this.undrawn);
    if (!this.confirm.isConnected) this.lens.rewind = null;
  }

  /** @param {Chart} chart */
  card(chart) {
    const card = new Card(chart, this.actions.redraw);
    /** @template {keyof HTMLElementEventMap} Name @param {Name} name @param {(event: HTMLElementEventMap[Name]) => void} handle */
    const on = (name, handle) =>
      card.canvas.addEventListener(name, (event) => {
        handle(event);
        this.actions.redraw();
      });
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      card.canvas.setPointerCapture(event.pointerId);
      this.press = { pixel: event.offsetX, step: this.stepAt(card, event.offsetX) };
    });
    on("pointermove", (event) => {
      [this.pointed, this.lens.cursor] = [card, this.stepAt(card, event.offsetX)];
      if (
        this.press &&
        (this.lens.drag || Math.abs(event.offsetX - this.press.pixel) > DRAG_PIXELS)
      ) {
        this.lens.drag = [this.press.step, this.lens.cursor];
      }
    });
    on("pointerup", () => {
      const { press, lens } = this;
      if (lens.drag) this.zoom([Math.min(...lens.drag), Math.max(...lens.drag)]);
      else if (press && lens.rewind !== null) this.dismiss();
      else if (press) this.offerRewind(card, press.step);
      this.press = lens.drag = null;
    });
    on("pointercancel", () => (this.press = this.lens.drag = null));
    on("pointerleave", () => (this.lens.cursor = null));
    on("blur", () => (this.lens.cursor = null));
    on("dblclick", () => this.zoom(null));
    on("keydown", (event) => this.key(card, event));
    return card;
  }

  /** The whole step at a pixel. A mark draws the cursor to itself. @param {Card} card @param {number} pixel */
  stepAt({ x }, pixel) {
    if (!x) return 0;
    const marks = this.store.events.filter((event) => event.symbol).map((event) => event.step);
    if (this.store.run.best) marks.push(this.store.run.best.step);
    const step =
      marks.find((each) => Math.abs(x.at(each) - pixel) <= SNAP_PIXELS) ??
      Math.round(x.from(pixel));
    return clamp(step, Math.ceil(x.low), Math.floor(x.high));
  }

  /** @param {Card} card @param {KeyboardEvent} event */
  key(card, event) {
    const { lens } = this;
    if (!card.x || event.ctrlKey || event.metaKey || (event.shiftKey && event.key !== "+")) return;
    const { low, high } = card.x;
    const cursor = lens.cursor ?? clamp(this.store.run.step, low, high);
    const stride = Math.ceil((high - low) / 100);
    /** @type {Record<string, number>} */
    const moves = {
      ArrowLeft: cursor - stride,
      ArrowRight: cursor + stride,
      Home: low,
      End: this.store.run.step,
    };
    if (event.key in moves) {
      [this.pointed, lens.cursor] = [card, clamp(moves[event.key], low, Math.floor(high))];
      card.write(this.store, lens, true);
      this.actions.announce(card.tip.innerText);
    } else if (["+", "=", "-"].includes(event.key)) {
      const factor = event.key === "-" ? 2 : 0.5;
      /** @type {Span} */
      const span = [
        Math.floor(cursor - (cursor - low) * factor),
        Math.ceil(cursor + (high - cursor) * factor),
      ];
      const all = span[0] <= 0 && span[1] >= this.store.extent()[1];
      this.zoom(all ? null : [Math.max(span[0], 0), span[1]]);
    } else if (event.key === "Escape") {
      this.zoom(null);
    } else if (event.key === "Enter") {
      this.offerRewind(card, cursor);
    } else {
      return;
    }
    event.preventDefault();
  }

  /** @param {Span | null} span */
  zoom(span) {
    this.lens.window = span && [span[0], Math.max(span[1], span[0] + NARROWEST)];
    this.dismiss();
    this.actions.zoomed();
  }

  /** @param {Card} card @param {number} step */
  offerRewind(card, step) {
    const { obstacles, earliest, step: now } = this.store.run;
    if (!this.options.rewind || !("rewind" in obstacles) || step >= now || !card.x) return;
    const tooFar = earliest !== null && step < earliest;
    const target = tooFar ? earliest : step;
    const limit = tooFar ? "The run cannot go back that far. " : "";
    const cost = retrainingText(this.store.run, target);
    const question = `${limit}Rewind to step ${stepText(target)}?${cost} What follows stays as a branch.`;
    setText(this.question, obstacles.rewind ?? question);
    setShown(this.yes, !obstacles.rewind);
    this.lens.rewind = target;
    card.plot.append(this.confirm);
    card.place(this.confirm, card.x.at(step));
    (obstacles.rewind ? this.no : this.yes).focus({ preventScroll: true });
  }

  dismiss() {
    if (this.confirm.contains(document.activeElement)) {
      this.confirm.parentElement?.querySelector("canvas")?.focus({ preventScroll: true });
    }
    this.lens.rewind = null;
    this.confirm.remove();
    this.actions.redraw();
  }
}
