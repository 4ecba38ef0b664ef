import { element } from "./dom.js";
import { Surface } from "./sheet.js";
import { drawViewAxes, unpacked } from "./views-axes.js";

const FIELD_PIXELS = 240;
// A shape for each class, so that colour is not the only cue: [corners, turn, inner radius].
const MARKER_SHAPES = [
  [16, 0, 1],
  [3, 0, 1],
  [4, 0.5, 1],
  [4, 0, 1],
  [3, 0.5, 1],
  [5, 0, 0.45],
  [4, 0, 0.35],
  [4, 0.5, 0.35],
  [3, 0.25, 1],
  [3, 0.75, 1],
];

/** The corners of a class's marker around the origin. @param {number} label @returns {Span[]} */
function markerCorners(label) {
  const [corners, turn, inner] = MARKER_SHAPES[label];
  const reach = inner < 1 ? 1.6 : corners > 4 ? 1 : corners > 3 ? 1.3 : 1.45;
  const count = inner < 1 ? 2 * corners : corners;
  return Array.from({ length: count }, (_, i) => {
    const angle = 2 * Math.PI * (i / count + turn / corners);
    const radius = reach * (i % 2 ? inner : 1);
    return [radius * Math.sin(angle), -radius * Math.cos(angle)];
  });
}

/** The plane, tinted by the class that wins there, under the samples. */
export class BoundaryPicture {
  keys = element("span", "tw-view-keys");
  field = element("canvas");
  /** The samples, which are drawn once. */
  markers = element("canvas");
  /** @type {Plane | null} */
  plane = null;
  /** @type {Theme | null} */
  theme = null;

  /** @param {string[]} palette @param {() => void} stale */
  constructor(palette, stale) {
    this.palette = palette;
    this.tints = palette.map((color) => [1, 3, 5].map((i) => parseInt(color.slice(i, i + 2), 16)));
    this.surface = new Surface(stale);
    this.surface.canvas.setAttribute("role", "img");
    this.root = element("div", "tw-plot tw-plane", this.surface.canvas);
    this.field.width = this.field.height = FIELD_PIXELS;
  }

  /** @param {Field} field @param {Plane} plane */
  show(field, plane) {
    const sheet = this.surface.begin();
    if (!sheet) return;
    const [x, y] = drawViewAxes(sheet, ...plane.spans, plane.axes);
    if (plane !== this.plane) this.showKeys(plane);
    if (plane !== this.plane || sheet.theme !== this.theme) this.drawMarkers(sheet, plane, x, y);
    [this.plane, this.theme] = [plane, sheet.theme];
    this.drawField(field, plane.classes.length);
    const { pen, left, top, right, bottom } = sheet;
    pen.clearRect(left, top, right - left, bottom - top);
    pen.drawImage(this.field, left, top, right - left, bottom - top);
    pen.drawImage(this.markers, 0, 0, this.surface.width, this.surface.height);
  }

  /** @param {Plane} plane */
  showKeys({ classes }) {
    const keys = classes.map((name, label) => {
      const marker = element("span", "tw-marker");
      const corners = markerCorners(label).map((at) => at.map((n) => `${50 + 31 * n}%`).join(" "));
      marker.style.clipPath = `polygon(${corners.join(",")})`;
      marker.style.background = this.palette[label];
      return element("span", "tw-key", marker, name);
    });
    this.keys.replaceChildren(...keys);
    const label = `The regions that the model gives to ${classes.join(", ")}.`;
    this.surface.canvas.setAttribute("aria-label", label);
  }

  /** @param {Sheet} sheet @param {Plane} plane @param {Axis} x @param {Axis} y */
  drawMarkers(sheet, plane, x, y) {
    const { width, height } = this.surface.canvas;
    Object.assign(this.markers, { width, height });
    const pen = this.markers.getContext("2d");
    if (!pen) return;
    pen.setTransform(sheet.pen.getTransform());
    const radius = sheet.theme.size * (plane.labels.length > 500 ? 0.22 : 0.29);
    const shapes = plane.classes.map((_, label) => markerCorners(label));
    Object.assign(pen, {
      strokeStyle: sheet.theme.paper,
      lineWidth: radius / 2,
      lineJoin: "round",
    });
    plane.labels.forEach((label, i) => {
      const [across, down] = [x.at(plane.x[i]), y.at(plane.y[i])];
      pen.beginPath();
      for (const [dx, dy] of shapes[label]) pen.lineTo(across + radius * dx, down + radius * dy);
      pen.closePath();
      pen.fillStyle = this.palette[label];
      pen.stroke();
      pen.fill();
    });
  }

  /** The scores are interpolated, and not the colours, which keeps the border sharp. @param {Field} field @param {number} classes */
  drawField({ size, behind, steps }, classes) {
    const grid = new Uint16Array(unpacked(behind).buffer);
    const image = new ImageData(FIELD_PIXELS, FIELD_PIXELS);
    const { data } = image;
    const scale = (size - 1) / FIELD_PIXELS;
    const row = new Float32Array(size * classes);
    for (let down = 0, pixel = 0; down < FIELD_PIXELS; down++) {
      const v = (down + 0.5) * scale;
      const [above, lower] = [Math.floor(v) * row.length, v % 1];
      for (let i = 0; i < row.length; i++)
        row[i] = (grid[above + i] * (1 - lower) + grid[above + row.length + i] * lower) / steps;
      for (let across = 0; across < FIELD_PIXELS; across++, pixel += 4) {
        const u = (across + 0.5) * scale;
        const before = Math.floor(u) * classes;
        const further = u - Math.floor(u);
        let best = Infinity;
        let second = Infinity;
        let winner = 0;
        for (let c = 0; c < classes; c++) {
          const lag = row[before + c] * (1 - further) + row[before + classes + c] * further;
          second = Math.min(second, Math.max(lag, best));
          if (lag < best) {
            best = lag;
            winner = c;
          }
        }
        const tint = this.tints[winner];
        const lead = second - best;
        data[pixel] = tint[0];
        data[pixel + 1] = tint[1];
        data[pixel + 2] = tint[2];
        // The surer the model is, the deeper the tint.
        data[pixel + 3] = 26 + (88 * lead) / (lead + 1.5);
      }
    }
    this.field.getContext("2d")?.putImageData(image, 0, 0);
  }
}
