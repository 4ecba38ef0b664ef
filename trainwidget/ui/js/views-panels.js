import { element } from "./dom.js";
import { axisOf, clamp, padded } from "./scale.js";
import { clipped, drawDots, drawPath, Surface } from "./sheet.js";
import { drawViewAxes, unpacked } from "./views-axes.js";

/** @param {(number | null)[]} values @returns {Span} */
function spanOfValues(values) {
  const finite = values.filter((value) => value !== null);
  const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 1];
  return low < high ? [low, high] : [low - 0.5, high + 0.5];
}

/** A plot or an image, over a few words. */
class PanelBox {
  image = element("canvas", "tw-pixels");
  text = element("div", "tw-plot tw-panel-text");
  words = element("div", "tw-panel-words");
  root = element("div", "tw-panel");

  /** @param {() => void} stale */
  constructor(stale) {
    this.surface = new Surface(stale);
    this.plot = element("div", "tw-plot", this.surface.canvas);
  }

  /** @param {Panel} panel @param {string[]} palette @param {boolean} small */
  show({ image, text, traces = [], lines = [], span, axes }, palette, small) {
    const picture = image ? this.image : text ? this.text : this.plot;
    this.text.textContent = text ?? "";
    if (this.root.firstChild !== picture) this.root.replaceChildren(picture, this.words);
    const words = lines.map((line) => Object.assign(element("div", "", line), { title: line }));
    this.words.replaceChildren(...words);
    if (image) {
      const { width, height, rgba } = image;
      Object.assign(this.image, { width, height });
      this.image.getContext("2d")?.putImageData(new ImageData(unpacked(rgba), width), 0, 0);
      return;
    }
    const sheet = this.surface.begin();
    if (!sheet) return;
    const across = spanOfValues(traces.flatMap((trace) => trace.x));
    const up = span ?? padded(spanOfValues(traces.flatMap((trace) => trace.y)));
    const { width, height } = this.surface;
    if (small) Object.assign(sheet, { left: 4, right: width - 4, top: 2, bottom: height - 2 });
    const [x, y] = small
      ? [axisOf(across, [4, sheet.right], false), axisOf(up, [sheet.bottom, 2], false)]
      : drawViewAxes(sheet, across, up, axes ?? ["", ""]);
    clipped(sheet, () => {
      for (const trace of traces) {
        const color = trace.color === null ? sheet.theme.muted : palette[trace.color];
        const xs = trace.x.map((value) => x.at(value ?? NaN));
        const ys = trace.y.map((value) => y.at(value ?? NaN));
        /** @type {Span[]} */
        const centres = xs.map((pixel, i) => [pixel, ys[i]]);
        const dash = trace.style === "dashed" ? [3, 1.5] : [];
        if (trace.style === "dots") drawDots(sheet, color, centres, 0.22);
        else
          drawPath(sheet, { color, dash, width: small || trace.color === null ? 1.4 : 2 }, xs, ys);
      }
    });
  }
}

/** Large plots above each other, or small ones in a grid. */
export class PanelsPicture {
  root = element("div", "tw-panels");
  keys = element("span", "tw-view-keys");
  /** @type {PanelBox[]} */
  boxes = [];

  /** @param {string[]} palette @param {() => void} stale */
  constructor(palette, stale) {
    this.palette = palette;
    this.stale = stale;
  }

  /** @param {Panel[]} panels @param {boolean} small */
  show(panels, small) {
    this.root.classList.toggle("tw-small-panels", small);
    if (this.boxes.length !== panels.length) {
      this.boxes = panels.map((_, i) => this.boxes[i] ?? new PanelBox(this.stale));
      this.root.replaceChildren(...this.boxes.map((box) => box.root));
      const columns = small
        ? clamp(Math.ceil(1.15 * panels.length ** 0.5), 1, 7)
        : 1 + Number(panels.length > 3);
      this.root.style.setProperty("--tw-columns", String(columns));
      this.root.style.setProperty("--tw-lines", String(Math.ceil(panels.length / columns)));
      const named = (panels[0]?.traces ?? []).filter((trace) => trace.name);
      this.keys.replaceChildren(...named.map((trace) => this.key(trace)));
    }
    panels.forEach((panel, i) => {
      // They share their axes, so the last one names them for all.
      const axes = i === panels.length - 1 ? panel.axes : undefined;
      this.boxes[i].show({ ...panel, axes }, this.palette, small);
    });
  }

  /** @param {Trace} trace */
  key({ color, name, style }) {
    const sample = element("span", `tw-swatch tw-${style}`);
    if (color !== null) sample.style.color = this.palette[color];
    return element("span", "tw-key", sample, name);
  }
}
