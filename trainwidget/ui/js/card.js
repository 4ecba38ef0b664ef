import { placeText } from "./axis.js";
import { colorSample } from "./branches.js";
import { element, setShown, setText } from "./dom.js";
import { stepText, valueText } from "./format.js";
import { paintChart } from "./paint.js";
import { nearest } from "./scale.js";
import { Surface } from "./sheet.js";
import { Store } from "./store.js";

const KEYS = "Arrow keys read values, plus and minus zoom, Escape shows all.";
const MARK_PIXELS = 6;
const REPAINT_MS = 1000; // a spike must show, however slowly the curve grows

/** A sample of a line for a legend: its dashes tell it apart as well as its colour. @param {Line} line */
function swatch({ color, dash }) {
  return colorSample(color, dash.length > 0);
}

/** A loop need not have epochs. @param {Best} best */
function whenText({ epoch, step }) {
  return epoch ? `epoch ${stepText(epoch)}` : `step ${stepText(step)}`;
}

/** One chart: its title and latest values, its canvas, and the values under the cursor. */
export class Card {
  tip = element("div", "tw-tip tw-hidden");
  best = element("span", "tw-key tw-best tw-hidden");
  ghosts = element("span", "tw-ghosts");
  /** @type {Ghost[]} */
  named = [];
  takenBack = element("span", "tw-key tw-taken-back tw-hidden", colorSample(""), "rolled back");
  peak = element("span", "tw-key tw-peak tw-hidden");
  /** @type {Axis | null} */
  x = null;
  painted = 0;
  paintedAt = 0;

  /** @param {Chart} chart @param {() => void} stale */
  constructor(chart, stale) {
    this.chart = chart;
    this.surface = new Surface(stale);
    this.canvas = this.surface.canvas;
    this.canvas.tabIndex = 0;
    this.canvas.setAttribute("role", "img");
    this.canvas.setAttribute("aria-label", `Chart of ${chart.title}. ${KEYS}`);
    this.values = chart.lines.map(() => element("span", "tw-value"));
    const keys = chart.lines.map((line, i) =>
      element("span", "tw-key", swatch(line), line.label, this.values[i]),
    );
    const title = element("span", "tw-title", chart.title);
    title.title = chart.title;
    this.plot = element("div", "tw-plot", this.canvas, this.tip);
    const others = [this.ghosts, this.takenBack, this.best, this.peak];
    const head = element("div", "tw-card-head", title, ...others, ...keys);
    this.root = element("div", chart.strip ? "tw-card tw-strip" : "tw-card", head, this.plot);
  }

  /** @param {Store} store @param {Lens} lens */
  paint(store, lens) {
    const sheet = this.surface.begin();
    if (!sheet) return;
    this.x = paintChart(sheet, this.chart, store, lens);
    [this.painted, this.paintedAt] = [store.run.step, performance.now()];
  }

  /** Paints only if the curves have grown by enough to see. @param {Store} store @param {Lens} lens */
  follow(store, lens) {
    const { x } = this;
    const grown = x && this.painted < x.high && x.at(store.run.step) - x.at(this.painted) >= 1;
    if (grown || performance.now() - this.paintedAt > REPAINT_MS) this.paint(store, lens);
  }

  /** @param {Store} store @param {Lens} lens @param {boolean} pointed whether the cursor is on this card */
  write(store, lens, pointed) {
    const { chart } = this;
    chart.lines.forEach((line, i) => {
      const latest = store.latest(line.name, lens.smooth);
      setText(this.values[i], latest === undefined ? "–" : valueText(chart, latest));
    });
    this.showBest(store.run.best);
    if (chart.strip) this.showPeak(store);
    if (chart === store.run.charts.at(-1)) this.nameGhosts(store);
    const { cursor } = lens;
    const reading = pointed && cursor !== null && !lens.drag && lens.rewind === null;
    setShown(this.tip, reading);
    if (reading && this.x) this.read(store, lens, cursor, this.x);
  }

  /** @param {Best | null} best */
  showBest(best) {
    const ours = best !== null && this.chart.lines.some((line) => line.name === best.name);
    setShown(this.best, ours);
    if (ours) setText(this.best, whenText(best));
    this.best.classList.toggle("tw-beaten", ours && best.beaten);
  }

  /** @param {Store} store */
  nameGhosts({ run, takenBack }) {
    setShown(this.takenBack, takenBack.length > 0);
    if (run.ghosts === this.named) return;
    this.named = run.ghosts;
    const keys = run.ghosts.map(({ name, color }) =>
      element("span", "tw-key tw-ghost", colorSample(color), name),
    );
    this.ghosts.replaceChildren(...keys.reverse());
  }

  /** @param {Store} store */
  showPeak(store) {
    const { ahead, step } = store.run;
    // The peak may lie beyond the axis, and a rate that is typed in a warm-up moves it.
    const coming = ahead.filter(([at]) => at > step).map(([, rate]) => rate);
    const peak = Math.max(...coming);
    const rises = peak > 1.05 * (store.latest("lr", false) ?? coming[0]);
    setShown(this.peak, rises);
    if (rises) setText(this.peak, `will rise to ${valueText(this.chart, peak)}`);
  }

  /** @param {Store} store @param {Lens} lens @param {number} cursor @param {Axis} x */
  read(store, lens, cursor, x) {
    const { chart } = this;
    const { scale } = store;
    const also = scale.x === "step" ? "" : ` · ${placeText(scale, cursor)}`;
    const rows = [element("div", "tw-tip-step", `step ${stepText(cursor)}${also}`)];
    for (const line of chart.lines) {
      const live = cursor <= store.run.step ? store.curve(line.name) : undefined;
      const ghost = store
        .ghosts(line.name)
        .filter((g) => g.steps[0] <= cursor && cursor <= g.steps[g.steps.length - 1]);
      for (const curve of [live, ...ghost]) {
        const i = curve ? nearest(curve.steps, cursor) : -1;
        if (!curve || i < 0) continue;
        const asides =
          line.noisy && lens.smooth ? [`smoothed ${valueText(chart, curve.smooth[i])}`] : [];
        if (curve.steps[i] !== cursor) asides.push(placeText(scale, curve.steps[i]));
        const branch = curve.age ? store.branchOf(curve) : null;
        const sample = swatch({ ...line, color: branch?.color ?? line.color });
        const value = element("span", "tw-value", valueText(chart, curve.values[i]));
        rows.push(
          element(
            "div",
            "tw-key",
            sample,
            line.label,
            value,
            element("span", "tw-aside", branch?.name ?? asides.join(", ")),
          ),
        );
      }
    }
    const { ahead, best } = store.run;
    if (chart.strip && cursor > store.run.step && cursor <= (ahead.at(-1)?.[0] ?? 0)) {
      const [step, rate] =
        ahead[
          nearest(
            ahead.map(([each]) => each),
            cursor,
          )
        ];
      rows.push(element("div", "", `planned ${valueText(chart, rate)} at step ${stepText(step)}`));
    }
    /** @param {{step: number}} marked */
    const isNear = ({ step }) => Math.abs(x.at(step) - x.at(cursor)) <= MARK_PIXELS;
    if (best && isNear(best))
      rows.push(element("div", "", `★ best ${best.name}, ${whenText(best)}`));
    for (const event of store.events.filter((each) => each.mark && isNear(each)).slice(-3)) {
      rows.push(element("div", "", `${event.symbol} ${event.text}`));
    }
    this.tip.replaceChildren(...rows);
    this.place(this.tip, x.at(cursor));
  }

  /** Puts a box beside a pixel, on the side with more room. @param {HTMLElement} box @param {number} pixel */
  place(box, pixel) {
    const { width } = this.surface;
    // In a narrow chart the values would cover the curves that they are of.
    box.classList.toggle("tw-below", box === this.tip && box.offsetWidth > 0.45 * width);
    const left = pixel > width / 2 ? pixel - 12 - box.offsetWidth : pixel + 12;
    box.style.left = `${Math.max(0, Math.min(left, width - box.offsetWidth))}px`;
  }
}
