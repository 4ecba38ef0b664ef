import { watchUndo } from "./branches.js";
import { Charts, firstLens } from "./charts.js";
import { element, setText } from "./dom.js";
import { Hands } from "./hands.js";
import { Header } from "./header.js";
import { Link } from "./link.js";
import { Panes } from "./panes.js";
import { keepRoom } from "./room.js";
import { Samples } from "./samples.js";
import { hidingPicture, keepPicture, standInForPicture } from "./saved.js";
import { Store } from "./store.js";
import { announceInTitle } from "./title.js";
import { Views } from "./views.js";

const ENVELOPE = ["view", "number", "answer"];
// What changes all the time while a run trains. Its text can wait: nobody reads that fast.
const ROUTINE = [
  "step",
  "position",
  "pace",
  "curves",
  "latest",
  "scenes",
  "samples",
  "ahead",
  "best",
  "earliest",
  "printed",
  "epochs",
  "output",
  "facts",
  "system",
  "halting",
  "branches",
  "snapshots",
  "stepSeconds",
  "undo",
  "peakShare",
];
const TEXT_MS = 230;

/** One showing of a run. A run that is shown twice has two, each with its own zoom and panes. */
class LiveView {
  store = new Store();
  header = new Header();
  pictureStyle = element("style");
  closing = new AbortController();
  /** @type {"" | "silent" | "gone"} */
  trouble = "";
  /** @type {Hands | null} */
  hands = null;
  /** @type {Set<Element>} */
  onScreen = new Set();
  drawing = 0;
  catchUp = 0;
  stale = false;
  written = 0;

  /** @param {Model} model @param {HTMLElement} el */
  constructor(model, el) {
    this.el = el;
    /** @type {Options} */
    this.options = model.get("options");
    this.lens = firstLens(this.options.x, this.options.smooth);
    this.link = new Link(model, {
      wishes: () => ({
        x: this.lens.x,
        window: this.lens.window,
        stepsAPixel: this.charts.stepsAPixel(),
        pane: this.panes.open,
        picks: this.samples.picks(),
        hands: this.hands?.names() ?? [],
      }),
      state: () => this.store.run.state,
      ended: () => this.store.ended,
      follows: this.options.follows,
      receive: (frame, bytes) => this.receive(frame, bytes),
      trouble: (trouble) => {
        if (trouble !== this.trouble) this.redraw();
        this.trouble = trouble;
      },
    });
    const changed = () => {
      this.link.ask();
      this.redraw();
    };
    this.charts = new Charts(this.store, this.lens, this.options, {
      redraw: () => this.redraw(),
      zoomed: changed,
      send: (message) => this.link.send(message),
      announce: (text) => setText(this.header.announcer, text),
    });
    this.views = new Views(this.options.palette, () => this.redraw());
    /** @type {Samples} */
    this.samples = new Samples(this.views, () => this.link.ask());
    const { switches } = this.charts;
    /** @type {Panes} */
    this.panes = new Panes(this.options, switches, changed, (message) => this.link.send(message));
    el.append(
      this.header.root,
      this.charts.root,
      this.views.first,
      this.charts.under,
      this.views.rest,
      this.panes.footer,
      this.panes.root,
      this.pictureStyle,
    );
    this.observer = new IntersectionObserver((entries) => this.intersect(entries));
    for (const part of [this.header.root, this.charts.root]) this.observer.observe(part);
    document.addEventListener("visibilitychange", () => this.intersect([]), {
      signal: this.closing.signal,
    });
    announceInTitle(model, this.closing.signal);
    const words = () => `Chart of a run at step ${this.store.run.step}`;
    standInForPicture(model, () => this.charts.cards, words, this.closing.signal);
  }

  /** @param {IntersectionObserverEntry[]} entries */
  intersect(entries) {
    for (const { target, isIntersecting } of entries)
      this.onScreen[isIntersecting ? "add" : "delete"](target);
    // The box that also holds the ipywidgets is not there yet when we are rendered.
    const root = this.el.closest(".tw-dashboard");
    if (!this.hands && root instanceof HTMLElement) {
      this.hands = new Hands(root, () => this.link.ask(), this.closing.signal);
      this.observer.observe(root);
      root.querySelector(".tw-fallback style")?.remove(); // we have brought our own
      const { signal } = this.closing;
      keepRoom(root, this.charts.root, signal);
      const foretell = (/** @type {boolean} */ on) => {
        this.lens.undoing = on;
        this.redraw();
      };
      watchUndo(root, foretell, signal);
      for (const name of ["pointerover", "click", "change", "keydown"])
        root.addEventListener(name, () => this.link.stir(), { capture: true, signal });
    }
    this.link.setVisible(this.onScreen.size > 0 && !document.hidden);
  }

  /** @param {Frame} frame @param {Bytes} [bytes] */
  receive(frame, bytes) {
    this.store.apply(frame, bytes);
    this.panes.apply(frame);
    this.views.apply(frame.scenes ?? []);
    this.samples.apply(frame);
    if (frame.answer) this.hands?.label();
    // Only a view that has something to show takes the place of the saved picture.
    if (frame.number === 0) setText(this.pictureStyle, hidingPicture(this.options.pictureId));
    const news = Object.keys(frame).filter((key) => !ENVELOPE.includes(key));
    if (!news.length) return;
    if (frame.halting) this.written = 0; // its word cannot wait, but the charts can
    this.redraw(this.store.run.state !== "running" || news.some((key) => !ROUTINE.includes(key)));
    // The text goes with a frame where it can, which spares the page a painting of its own.
    clearTimeout(this.catchUp);
    this.catchUp = setTimeout(() => this.redraw(), 2 * TEXT_MS);
  }

  /** With `whole` false only what has moved is painted, and the text waits for its turn. */
  redraw(whole = true) {
    this.stale ||= whole;
    this.drawing ||= requestAnimationFrame((now) => {
      const { stale } = this;
      [this.drawing, this.stale] = [0, false];
      const writing = stale || now - this.written >= TEXT_MS;
      if (stale) clearTimeout(this.catchUp);
      if (this.store.x !== this.lens.x) this.store.place(this.lens.x);
      if (stale) this.charts.show();
      else this.charts.follow(writing);
      this.views.show();
      if (!writing) return;
      this.written = now;
      this.charts.write();
      this.header.show(this.store.run, this.trouble, this.lens.undoing);
      this.panes.show(this.store);
    });
  }

  close() {
    this.closing.abort();
    this.observer.disconnect();
    this.link.close();
    this.charts.close();
    cancelAnimationFrame(this.drawing);
    clearTimeout(this.catchUp);
    this.el.replaceChildren();
  }
}

export default {
  initialize: keepPicture,
  /** @param {{model: Model, el: HTMLElement}} context */
  render({ model, el }) {
    const view = new LiveView(model, el);
    return () => view.close();
  },
};
