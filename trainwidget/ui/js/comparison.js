import { BY_STEP, placeText, scaleOf } from "./axis.js";
import { Card } from "./card.js";
import { Charts, firstLens } from "./charts.js";
import { RunTable } from "./comparison-table.js";
import { element, setShown, setText } from "./dom.js";
import { valueText } from "./format.js";
import { Link } from "./link.js";
import { hidingPicture, keepPicture } from "./saved.js";
import { nearest } from "./scale.js";
import { Store } from "./store.js";

const FOLLOW_MS = 700;
const MOST_READ = 10;
// Runs have no steps in common, so the charts count in millionths of an epoch or a second.
const TICKS = 1e6;
const GONE = "The kernel is gone, so this is the last that was seen. Run the cell again.";

/**
 * A row for the tip, unless the curve ends before the cursor.
 * @param {Chart} chart @param {Line} line @param {Store} store @param {number} cursor
 */
function readingOf(chart, line, store, cursor) {
  const [curve, high] = [store.curve(line.name), store.curve(`${line.name}@high`)];
  if (!curve || !(cursor <= curve.steps[curve.steps.length - 1])) return [];
  const i = nearest(curve.steps, cursor);
  const [step, value] = [curve.steps[i], curve.values[i]];
  const sample = element("span", "tw-swatch");
  sample.style.color = line.color;
  const text = element("span", "tw-value", valueText(chart, value));
  const spread = high ? high.values[nearest(high.steps, step)] - value : NaN;
  const asides = spread >= 0 ? [`± ${valueText(chart, spread)}`] : [];
  const [at, asked] = [step, cursor].map((each) => placeText(store.scale, each));
  const aside = element("span", "tw-aside", [...asides, ...(at === asked ? [] : [at])].join(", "));
  return [{ value, row: element("div", "tw-key", sample, line.label, text, aside) }];
}

/** Each line is a run, and the table is their legend. */
class RunCharts extends Charts {
  /** @param {Chart} chart */
  card(chart) {
    // Only the dashes of a chart with several series need a key.
    const card = super.card({ ...chart, lines: chart.lines.length > 1 ? chart.lines : [] });
    for (const value of card.values) value.remove();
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
      .flatMap((line) => readingOf(chart, line, this.store, cursor))
      .sort((a, b) => (chart.percent ? b.value - a.value : a.value - b.value));
    const rest = readings.length - MOST_READ;
    tip.replaceChildren(
      element("div", "tw-tip-step", placeText(this.store.scale, cursor)),
      ...readings.slice(0, MOST_READ).map(({ row }) => row),
      ...(rest > 0 ? [element("div", "tw-aside", `and ${rest} more`)] : []),
    );
    card.place(tip, x.at(cursor));
  }
}

/** One showing of a comparison. ui/comparison.py is the other end. */
class ComparisonView {
  store = new Store();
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
    this.pictureId = model.get("options").pictureId;
    this.lens = firstLens(model.get("options").x);
    this.link = new Link(model, {
      wishes: () => {
        const { x } = this.lens;
        const window = this.lens.window?.map(this.scale().at) ?? null;
        const same = String(this.frame?.asked) === String([x, window]);
        return { x, window, known: (same && this.frame?.versions) || [] };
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
        element("span", "tw-switches", ...this.charts.switches),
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

  scale() {
    return this.lens.x === "step" ? BY_STEP : scaleOf(this.lens.x, [0, TICKS], [0, 1]);
  }

  /** @param {Frame & Compared} frame @param {Bytes} [bytes] */
  receive(frame, bytes) {
    if (!frame.rows) return;
    const { store } = this;
    setText(this.pictureStyle, hidingPicture(this.pictureId));
    store.received = store.received.filter(({ name }) => !frame.stale.includes(parseInt(name)));
    store.apply(/** @type {Frame} */ ({ curves: frame.curves }), bytes);
    if (JSON.stringify(frame.charts) !== JSON.stringify(this.frame?.charts)) {
      store.run.charts = structuredClone(frame.charts);
      this.charts.build(store.run.charts);
    }
    this.frame = frame;
    store.run.state = frame.live ? "running" : "finished";
    setText(this.skipped, frame.skipped.map((why) => `Left out: ${why}`).join("\n"));
    setShown(this.skipped, frame.skipped.length > 0);
    const shared = frame.shared.join(" · ");
    const same =
      shared && `${frame.rows.length > 1 || frame.grouped ? "The same in all: " : ""}${shared}`;
    const over = frame.averaged.length ? ` over ${frame.averaged.join(", ")}` : "";
    setText(this.shared, `${frame.grouped ? `Mean ± standard deviation${over}. ` : ""}${same}`);
    this.table.apply(frame);
    this.choose();
  }

  /** The curves of the runs that are ticked. The one under the pointer stands out. */
  choose() {
    const { frame, store, table, lens } = this;
    if (!frame) return;
    /** @param {number} row */
    const prefix = (row) => (frame.grouped ? `${row}@${lens.x}//` : `${row}//`);
    store.place(lens.x, this.scale());
    store.run.wild = frame.wild.map((name) => name.replace(/^\d+\/\//, prefix(parseInt(name))));
    store.run.undrawn = frame.undrawn;
    // A live page has the scales of an axis only once the kernel has answered.
    if (lens.x !== "step" && (frame.asked?.[0] ?? lens.x) === lens.x) {
      const placed = new Set(store.curves.map(({ name }) => name.split("//")[0] + "//"));
      const names = frame.rows.filter((_, row) => !placed.has(prefix(row))).map((row) => row.name);
      if (names.length) store.run.undrawn = `Not drawn, with no ${lens.x} yet: ${names.join(", ")}`;
    }
    store.curves = store.curves
      .filter(
        ({ name }) => table.isShown(parseInt(name)) && name.startsWith(prefix(parseInt(name))),
      )
      .map((curve) => (lens.smooth ? { ...curve, values: curve.smooth } : curve));
    store.run.step = Math.max(0, ...store.curves.map(({ steps }) => steps.at(-1) ?? 0));
    const front = table.isShown(table.pointed) ? table.pointed : -1;
    const shown = [...frame.rows.keys()].filter((run) => table.isShown(run) && run !== front);
    store.run.charts.forEach((chart, index) => {
      const { lines } = frame.charts[index];
      chart.lines = [...shown, ...(front < 0 ? [] : [front])].flatMap((run) =>
        lines.map((line) => ({
          ...line,
          name: prefix(run) + line.name,
          label: frame.rows[run].name + (lines.length > 1 ? ` ${line.label}` : ""),
          color: frame.rows[run].color + (front < 0 || run === front ? "" : "38"),
          noisy: false,
        })),
      );
    });
  }

  redraw() {
    this.drawing ||= requestAnimationFrame(() => {
      this.drawing = 0;
      this.choose();
      this.charts.show();
      this.charts.write();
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
