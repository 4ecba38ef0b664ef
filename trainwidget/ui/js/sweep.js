import { button, element, setShown, setText } from "./dom.js";
import { rateText, stepText, tickText } from "./format.js";
import { axisOf, fullRange, nearest, padded, ticksOf } from "./scale.js";
import { Surface, clipped, drawAxes, drawDots, drawPath, verticals } from "./sheet.js";

/**
 * A sweep ends in an explosion, which would flatten the rest. The range holds all up to where
 * training breaks down, at ten times the offered rate, and as much again for the rise after it.
 * @param {number[]} rates @param {number[]} losses @param {number | null} lr @returns {Span}
 */
export function sweepRange(rates, losses, lr) {
  const [low, high] = fullRange([losses]) ?? [0, 1];
  const calm = lr === null ? losses : losses.slice(0, nearest(rates, 10 * lr) + 1);
  const top = fullRange([calm])?.[1] ?? high;
  return padded([low, top > low ? Math.min(high, top + (top - low)) : high]);
}

/** The result of Find rate: the loss against the rate, and a button for the rate it offers. */
export class SweepCard {
  title = element("span", "tw-title");
  verdict = element("span", "tw-aside");
  /** @type {Sweep | null} */
  sweep = null;
  dismissed = false;

  /** @param {() => void} stale @param {(rate: number) => void} accept */
  constructor(stale, accept) {
    this.surface = new Surface(stale);
    this.surface.canvas.setAttribute("role", "img");
    this.surface.canvas.setAttribute("aria-label", "Chart of the loss against the learning rate");
    this.use = button(
      "",
      "tw-button tw-primary",
      () => this.sweep?.lr && accept(Number(rateText(this.sweep.lr))),
    );
    const close = button("Close", "tw-button", () => {
      this.dismissed = true;
      stale();
    });
    const head = element("div", "tw-card-head", this.title, this.verdict, this.use, close);
    this.root = element(
      "div",
      "tw-card tw-sweep tw-hidden",
      head,
      element("div", "tw-plot", this.surface.canvas),
    );
  }

  /** @param {Facts} run */
  show({ sweep, obstacles, peakShare }) {
    if (sweep !== this.sweep) {
      this.dismissed = false;
    }
    this.sweep = sweep;
    setShown(this.root, sweep !== null && !this.dismissed);
    if (!sweep || this.dismissed) return;
    setText(this.title, `loss by rate, at step ${stepText(sweep.step)}`);
    const start = peakShare < 1 ? `rising from ${rateText((sweep.lr ?? 0) * peakShare)}` : "";
    setText(this.verdict, sweep.lr === null ? "No rate that it found beats the present one" : start);
    setShown(this.use, sweep.lr !== null && "set_lr" in obstacles);
    setText(this.use, `Use ${rateText(sweep.lr ?? 0)}${start && " as the peak"}`);
    this.use.disabled = Boolean(obstacles.set_lr);
    this.use.title = obstacles.set_lr ?? "Set the learning rate to the one found";
    const sheet = this.surface.begin();
    if (sheet && sweep.rates.length > 1) this.paint(sheet, sweep);
  }

  /** @param {Sheet} sheet @param {Sweep} sweep */
  paint(sheet, { rates, losses, lr }) {
    const values = losses.map((loss) => loss ?? NaN);
    const x = axisOf([rates[0], rates[rates.length - 1]], [sheet.left, sheet.right], true);
    const y = axisOf(sweepRange(rates, values, lr), [sheet.bottom, sheet.top], false);
    const across = ticksOf(x, (sheet.right - sheet.left) / (5 * sheet.theme.size));
    drawAxes(
      sheet,
      across.map((rate) => [x.at(rate), rateText(rate)]),
      ticksOf(y, 5).map((v) => [y.at(v), tickText(v)]),
    );
    clipped(sheet, () =>
      drawPath(sheet, { color: sheet.theme.ink, width: 1.7 }, rates.map(x.at), values.map(y.at)),
    );
    if (lr === null) return;
    verticals(sheet, { color: sheet.theme.muted, dash: [2, 3] }, [x.at(lr)]);
    drawDots(sheet, sheet.theme.ink, [[x.at(lr), y.at(values[nearest(rates, lr)])]], 0.36);
  }
}
