import { element, setShown, setText } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";

/** @param {number} bytes */
function bytesText(bytes) {
  return bytes >= 2 ** 30
    ? `${(bytes / 2 ** 30).toFixed(1)} GB`
    : `${Math.round(bytes / 2 ** 20)} MB`;
}

/** @param {number} percent */
function percentText(percent) {
  return `${Math.round(percent)}%`;
}

/** @param {number} speed */
function speedText(speed) {
  return speed >= 100 ? Math.round(speed).toLocaleString("en-US") : speed.toPrecision(3);
}

/** Each figure's key, label, text, the least top of its scale, and hint. @type {[string, string, (value: number) => string, number, string][]} */
const FIGURES = [
  ["steps_per_second", "steps/s", speedText, 0, "With validation, and without the pauses"],
  ["data_wait", "data wait", (x) => percentText(100 * x), 1, "Time spent fetching batches"],
  ["cpu", "CPU", percentText, 100, "Of the training process. 100% is one core"],
  ["memory", "memory", bytesText, 0, "Resident in the training process"],
  ["gpu", "GPU", percentText, 100, "Time in which the GPU ran a kernel"],
  ["gpu_memory", "GPU memory", bytesText, 0, "Reserved by torch"],
];

/** One figure: its latest value over its course. The scale begins at zero. */
class SystemFigure {
  value = element("b");
  line = document.createElementNS(SVG, "polyline");

  /** @param {(typeof FIGURES)[number]} figure */
  constructor([key, label, text, top, hint]) {
    this.key = key;
    this.text = text;
    this.top = top;
    this.hint = hint;
    const chart = document.createElementNS(SVG, "svg");
    chart.setAttribute("viewBox", "0 0 100 100");
    chart.setAttribute("preserveAspectRatio", "none");
    chart.setAttribute("aria-hidden", "true");
    chart.append(this.line);
    const head = element("div", "", element("span", "", label), " ", this.value);
    this.root = element("div", "tw-gauge tw-hidden", head, chart);
  }

  /** @param {SystemRow[]} all */
  show(all) {
    const rows = all.filter((row) => this.key in row);
    setShown(this.root, rows.length > 0);
    if (!rows.length) return;
    const values = rows.map((row) => row[this.key]);
    const peak = Math.max(...values);
    const top = Math.max(peak, this.top) || 1;
    const total = rows.reduce((sum, row) => sum + row.seconds, 0);
    let passed = 0;
    const points = rows.map((row, i) => {
      passed += row.seconds;
      return [(100 * passed) / total, 100 - (100 * values[i]) / top];
    });
    this.line.setAttribute("points", [[0, points[0][1]], ...points].join(" "));
    setText(this.value, this.text(values[values.length - 1]));
    this.root.title = `${this.hint}. Peak: ${this.text(peak)}`;
  }
}

/** What the run takes of its machine, over all its time. */
export class SystemPane {
  figures = FIGURES.map((figure) => new SystemFigure(figure));
  root = element("div", "tw-pane tw-system", ...this.figures.map((each) => each.root));

  /** @param {SystemRow[]} rows */
  show(rows) {
    for (const each of this.figures) each.show(rows);
  }
}
