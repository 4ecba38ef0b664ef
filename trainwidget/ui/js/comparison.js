import { Card } from "./card.js";
import { Charts } from "./charts.js";
import { RunTable } from "./comparison-table.js";
import { button, element, setShown, setText } from "./dom.js";
import { stepText, valueText } from "./format.js";
import { Link } from "./link.js";
import { hidingPicture, keepPicture } from "./saved.js";
import { nearest } from "./scale.js";
import { Store } from "./store.js";

const FOLLOW_MS = 700;
const MOST_READ = 10;
const GONE = "The kernel is gone, so this is the last that was seen. Run the cell again.";

/**
 * A row for the tip, unless the curve ends before the cursor.
 * @param {Chart} chart @param {Line} line @param {Curve | undefined} curve @param {number} cursor
 */
function readingOf(chart, line, curve, cursor) {
  if (!curve || !(cursor <= curve.steps[curve.steps.length - 1])) return [];
  const i = nearest(curve.steps, cursor);
  const [step, value] = [curve.steps[i], curve.values[i]];
  const sample = element("span", "tw-swatch");
  sample.style.color = line.color;
  const text = element("span", "tw-value", valueText(chart, value));
  const aside = element("span", "tw-aside", step === cursor ? "" : `step ${stepText(step)}`);
  return [{ value, row: element("div", "tw-key", sample, line.label, text, aside) }];
}

/** Each line is a run, and the table is their legend. */
class RunCharts extends Charts {
  /** @param {Chart} chart */
  card(chart) {
    const card = super.card({ ...chart, lines: [] });
    card.write = (_store, _lens, pointed) => this.read(card, pointed);
    return card;
  }

  /** @param {Card} card @param {boolean} pointed */
  read(card, pointed) {
    const { cursor, drag } = this.lens;
    const { chart, x, tip } = card;
    setShown(tip, pointed && cursor !== null && !drag);
    if (!pointed || cursor === null || !x) return;
    const readings = chart.lines
      .flatMap((line) => readingOf(chart, line, this.store.curve(line.name), cursor))
      .sort((a, b) => (chart.percent ? b.value - a.value : a.value - b.value));
    const rest = readings.length - MOST_READ;
    tip.replaceChildren(
      element("div", "tw-tip-step", `step ${stepText(cursor)}`),
      ...readings.slice(0, MOST_READ).map(({ row }) => row),
      ...(rest > 0 ? [element("div", "tw-aside", `and ${rest} more`)] : []),
    );
    card.place(tip, x.at(cursor));
  }
}

/** One showing of a comparison. sharing/comparison.py is the other end. */
class ComparisonView {
  /** All that was sent, and the part of it that is drawn. */
  received = new Store();
  store = new Store();
  /** @type {Lens} */
  lens = { window: null, log: false, smooth: true, cursor: null, drag: null, rewind: null };
  /** @type {Compared | null} */
  frame = null;
  table = new RunTable(() => this.redraw());
  shared = element("span", "tw-shared tw-aside");
  trouble = element("div", "tw-message tw-warning tw-hidden", GONE);
  skipped = element("div", "tw-message tw-warning tw-skipped tw-hidden");
  announcer = element("div", "tw-announcer");
  pictureStyle = element("style");
  drawing = 0;

  /** @param {Model} model @param {HTMLElement} el */
  constructor(model, el) {
    this.pictureId = model.get("options")?.pictureId;
    this.link = new Link(model, {
      wishes: () => {
        const { window } = this.lens;
        const same = String(this.frame?.span ?? null) === String(window);
        return { window, known: (same && this.frame?.versions) || [] };
      },
      // It is never "running" to the link, which would then ask without a break in Colab.
      state: () => "",
      ended: () => !this.frame?.live,
      follows: true,
      receive: (frame, bytes) => this.receive(/** @type {any} */ (frame), bytes),
      trouble: (trouble) => setShown(this.trouble, trouble === "gone"),
    });
    this.charts = new RunCharts(this.store, this.lens, /** @type {Options} */ ({}), {
      redraw: () => this.redraw(),
      zoomed: () => this.link.ask(),
      send: () => {},
      announce: (text) => setText(this.announcer, text),
    });
    this.announcer.setAttribute("aria-live", "polite");
    this.unzoom = button("Show all", "tw-switch-button tw-hidden", () => this.charts.zoom(null));
    const switches = [this.toggle("Log scale", "log"), this.toggle("Smooth", "smooth")];
    this.root = element(
      "div",
      "tw-dashboard tw-comparison",
      this.trouble,
      this.skipped,
      this.table.root,
      this.table.cue,
      element(
        "div",
        "tw-footer",
        this.shared,
        element("span", "tw-switches", this.unzoom, ...switches),
      ),
      this.charts.root,
      this.charts.under,
      this.announcer,
      this.pictureStyle,
    );
    el.append(this.root);
    this.observer = new IntersectionObserver((entries) =>
      this.link.setVisible(entries[entries.length - 1].isIntersecting),
    );
    this.observer.observe(this.root);
    this.timer = setInterval(
      () => this.frame?.live && !document.hidden && this.link.ask(),
      FOLLOW_MS,
    );
  }

  /** @param {string} name @param {"log" | "smooth"} key */
  toggle(name, key) {
    const made = button(name, "tw-switch-button", () => {
      this.lens[key] = !this.lens[key];
      made.setAttribute("aria-pressed", String(this.lens[key]));
      this.redraw();
    });
    made.setAttribute("aria-pressed", String(this.lens[key]));
    return made;
  }

  /** @param {Frame & Compared} frame @param {Bytes} [bytes] */
  receive(frame, bytes) {
    if (!frame.rows) return;
    const { received, store } = this;
    setText(this.pictureStyle, hidingPicture(this.pictureId));
    received.curves = received.curves.filter(({ name }) => !frame.stale.includes(parseInt(name)));
    received.apply(/** @type {Frame} */ ({ curves: frame.curves }), bytes);
    if (JSON.stringify(frame.series) !== JSON.stringify(this.frame?.series))
      store.run.charts = frame.series.map((each) => ({
        ...each,
        title: each.name,
        lines: [],
        levels: {},
      }));
    this.frame = frame;
    store.run.state = frame.live ? "running" : "finished";
    store.run.undrawn = frame.undrawn;
    store.run.wild = frame.wild;
    setText(this.skipped, frame.skipped.map((why) => `Left out: ${why}`).join("\n"));
    setShown(this.skipped, frame.skipped.length > 0);
    const shared = frame.shared.join(" · ");
    setText(this.shared, shared && `${frame.rows.length > 1 ? "The same in all: " : ""}${shared}`);
    this.table.apply(frame);
  }

  /** The curves of the runs that are ticked. The one under the pointer stands out. */
  choose() {
    const { frame, store, table, lens } = this;
    if (!frame) return;
    store.curves = this.received.curves
      .filter(({ name }) => table.isShown(parseInt(name)))
      .map((curve) => (lens.smooth ? { ...curve, values: curve.smooth } : curve));
    store.run.step = Math.max(0, ...store.curves.map(({ steps }) => steps.at(-1) ?? 0));
    const front = table.isShown(table.pointed) ? table.pointed : -1;
    const shown = [...frame.rows.keys()].filter((run) => table.isShown(run) && run !== front);
    store.run.charts.forEach((chart, index) => {
      const { name, dots } = frame.series[index];
      chart.lines = [...shown, ...(front < 0 ? [] : [front])].map((run) => ({
        name: `${run}//${name}`,
        label: frame.rows[run].name,
        color: frame.rows[run].color + (front < 0 || run === front ? "" : "38"),
        dash: [],
        noisy: false,
        dots,
      }));
    });
  }

  redraw() {
    this.drawing ||= requestAnimationFrame(() => {
      this.drawing = 0;
      this.choose();
      this.charts.show();
      this.charts.write();
      setShown(this.unzoom, this.lens.window !== null);
    });
  }

  close() {
    clearInterval(this.timer);
    cancelAnimationFrame(this.drawing);
    this.observer.disconnect();
    this.link.close();
    this.charts.close();
    this.root.remove();
  }
}

export default {
  initialize: keepPicture,
  /** @param {{model: Model, el: HTMLElement}} context */
  render({ model, el }) {
    const view = new ComparisonView(model, el);
    return () => view.close();
  },
};
