import { element } from "./dom.js";
import { clamp } from "./scale.js";

/** A canvas that stays sharp, and says when its size or the page's theme has changed. */
export class Surface {
  canvas = element("canvas");
  width = 0;
  height = 0;
  /** @type {Theme | null} */
  theme = null;

  /** @param {() => void} stale */
  constructor(stale) {
    this.observer = new ResizeObserver(([{ contentRect }]) => {
      [this.width, this.height, this.theme] = [contentRect.width, contentRect.height, null];
      stale();
    });
    this.observer.observe(this.canvas);
    this.themes = new MutationObserver(() => {
      this.theme = null;
      if (this.canvas.isConnected) stale();
    });
    for (const host of [document.documentElement, document.body]) {
      const attributeFilter = ["data-jp-theme-name", "data-vscode-theme-id", "theme", "class"];
      this.themes.observe(host, { attributeFilter });
    }
  }

  close() {
    this.observer.disconnect();
    this.themes.disconnect();
  }

  /** Clears the canvas. It gives nothing while the canvas has no room. @returns {Sheet | null} */
  begin() {
    const { canvas, width, height } = this;
    const pen = canvas.getContext("2d");
    if (!pen || width < 10 || height < 10 || !canvas.isConnected) return null;
    const theme = (this.theme ??= themeOf(canvas));
    const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== across || canvas.height !== down)
      [canvas.width, canvas.height] = [across, down];
    pen.setTransform(across / width, 0, 0, down / height, 0, 0);
    pen.clearRect(0, 0, width, height);
    pen.font = theme.font;
    pen.lineJoin = "bevel";
    const em = theme.size;
    const [left, right, top, bottom] = [4.2 * em, width - 1.2 * em, 0.7 * em, height - 2 * em].map(
      Math.round,
    );
    return { pen, theme, left, right, top, bottom };
  }
}

/** @param {HTMLElement} canvas @returns {Theme} */
function themeOf(canvas) {
  const style = getComputedStyle(canvas);
  const [muted, grid, paper, alarm] = ["muted", "line", "paper", "alarm"].map((name) =>
    style.getPropertyValue(`--tw-${name}`),
  );
  const font = `${style.fontSize} ${style.fontFamily}`;
  return { ink: style.color, muted, grid, paper, alarm, font, size: parseFloat(style.fontSize) };
}

/**
 * @typedef {{color: string, width?: number, alpha?: number, dash?: number[]}} Ink
 */

/** Strokes what `trace` lays out. @param {Sheet} sheet @param {Ink} ink @param {() => void} trace */
export function stroke({ pen, theme }, { color, width = 1, alpha = 1, dash = [] }, trace) {
  const weight = width === 1 ? 1 : (width * theme.size) / 11;
  Object.assign(pen, { strokeStyle: color, lineWidth: weight, globalAlpha: alpha });
  pen.setLineDash(dash.map((length) => length * weight));
  pen.beginPath();
  trace();
  pen.stroke();
  pen.globalAlpha = 1;
}

/** Fills what `trace` lays out. @param {Sheet} sheet @param {Ink} ink @param {() => void} trace */
export function fill({ pen }, { color, alpha = 1 }, trace) {
  Object.assign(pen, { fillStyle: color, globalAlpha: alpha });
  pen.beginPath();
  trace();
  pen.fill();
  pen.globalAlpha = 1;
}

/** @param {Sheet} sheet @param {Ink} ink @param {number[]} xs */
export function verticals(sheet, ink, xs, top = sheet.top) {
  stroke(sheet, ink, () => {
    for (const x of xs) {
      sheet.pen.moveTo(Math.floor(x) + 0.5, top);
      sheet.pen.lineTo(Math.floor(x) + 0.5, sheet.bottom);
    }
  });
}

/** @param {Sheet} sheet @param {Ink} ink @param {number[]} ys */
export function horizontals(sheet, ink, ys) {
  stroke(sheet, ink, () => {
    for (const y of ys) {
      sheet.pen.moveTo(sheet.left, Math.floor(y) + 0.5);
      sheet.pen.lineTo(sheet.right, Math.floor(y) + 0.5);
    }
  });
}

/**
 * @param {Sheet} sheet @param {string} text @param {number} x @param {number} y
 * @param {CanvasTextAlign} align
 */
export function write({ pen, theme }, text, x, y, align, color = theme.muted) {
  Object.assign(pen, { fillStyle: color, textAlign: align, textBaseline: "middle" });
  pen.fillText(text, x, y);
}

/**
 * Writes on a rim of paper, so that the lines behind do not strike through.
 * @param {Sheet} sheet @param {string} text @param {number} x @param {number} y
 * @param {CanvasTextAlign} align
 */
export function writeOver(sheet, text, x, y, align) {
  const { pen, theme } = sheet;
  const width = pen.measureText(text).width;
  const left = x - width * (align === "right" ? 1 : align === "center" ? 0.5 : 0);
  fill(sheet, { color: theme.paper, alpha: 0.85 }, () =>
    pen.rect(left - 2, y - 0.55 * theme.size, width + 4, 1.1 * theme.size),
  );
  write(sheet, text, x, y, align);
}

/** Keeps a drawing within the plot. @param {Sheet} sheet @param {() => void} draw */
export function clipped({ pen, left, right, top, bottom }, draw) {
  pen.save();
  pen.beginPath();
  pen.rect(left - 3, top, right - left + 7, bottom - top + 1);
  pen.clip();
  draw();
  pen.restore();
}

/** @typedef {[pixel: number, text: string]} Tick */

/** Grid lines and the labels of both axes. @param {Sheet} sheet @param {Tick[]} across @param {Tick[]} up */
export function drawAxes(sheet, across, up) {
  const { pen, theme, left, right, bottom } = sheet;
  horizontals(
    sheet,
    { color: theme.grid, alpha: 0.6 },
    up.map(([y]) => y),
  );
  horizontals(sheet, { color: theme.muted, alpha: 0.6 }, [bottom]);
  let below = Infinity;
  for (const [y, text] of up) {
    if (below - y < 1.1 * theme.size) continue;
    below = y;
    write(sheet, text, left - 0.6 * theme.size, y, "right");
  }
  for (const [x, text] of across) {
    const last = right + theme.size - pen.measureText(text).width / 2;
    write(sheet, text, Math.min(x, last), bottom + 1.15 * theme.size, "center");
  }
}

/** A line through points, broken where one is not finite. @param {Sheet} sheet @param {Ink} ink @param {number[]} xs @param {number[]} ys */
export function drawPath(sheet, ink, xs, ys, stepped = false) {
  const { pen } = sheet;
  stroke(sheet, ink, () => {
    let [down, lastX, lastY] = [false, 0, 0];
    for (let i = 0; i < xs.length; i++) {
      if (!Number.isFinite(ys[i])) {
        down = false;
        continue;
      }
      // A canvas drops a path whose coordinates are huge.
      const x = clamp(xs[i], -1e5, 1e5);
      const y = clamp(ys[i], -1e4, 1e4);
      // Points within a pixel of each other cost time and show nothing.
      if (down && i + 1 < xs.length && x - lastX < 1 && Math.abs(y - lastY) < 1.5) continue;
      if (!down) pen.moveTo(x, y);
      else if (stepped) pen.lineTo(lastX, y);
      pen.lineTo(x, y);
      down = true;
      lastX = x;
      lastY = y;
    }
  });
}

/** Fills an outline, less its corners that are not finite. @param {Sheet} sheet @param {Ink} ink @param {Span[]} outline */
export function drawBand(sheet, ink, outline) {
  fill(sheet, ink, () => {
    for (const [x, y] of outline)
      if (Number.isFinite(y)) sheet.pen.lineTo(clamp(x, -1e5, 1e5), clamp(y, -1e4, 1e4));
  });
}

/**
 * A smooth curve as one mean for each stretch of a few pixels, which is far cheaper to stroke.
 * @param {Sheet} sheet @param {Ink} ink @param {number[]} xs @param {number[]} ys
 */
export function drawSmooth(sheet, ink, xs, ys) {
  /** @type {[number[], number[]]} */
  const [acrosses, downs] = [[xs[0]], [ys[0]]];
  for (let start = 1, end = 1; start < xs.length; start = end) {
    const stretch = Math.floor(xs[start] / 2);
    let [sumX, sumY] = [0, 0];
    for (; end === start || (end < xs.length - 1 && Math.floor(xs[end] / 2) === stretch); end++) {
      sumX += xs[end];
      sumY += ys[end];
    }
    acrosses.push(sumX / (end - start));
    downs.push(sumY / (end - start));
  }
  drawPath(sheet, ink, acrosses, downs);
}

/**
 * A curve with more points than pixels, as the area between its lows and highs. That looks like
 * the zigzag through them all, and is several times cheaper.
 * @param {Sheet} sheet @param {Ink} ink @param {number[]} xs @param {number[]} ys
 */
export function drawDense({ pen }, { color, alpha = 1 }, xs, ys) {
  Object.assign(pen, { fillStyle: color, globalAlpha: alpha });
  let [column, low, high, last] = [NaN, NaN, NaN, NaN];
  // One turn past the end draws the last column.
  for (let i = 0; i <= xs.length; i++) {
    if (i < xs.length && !Number.isFinite(ys[i])) continue;
    const x = Math.floor(xs[i]);
    const y = Math.round(clamp(ys[i], -10, 1e4));
    if (x !== column) {
      if (!Number.isNaN(column))
        pen.fillRect(column, low, Math.min(x - column || 1, 2), high - low + 1);
      low = high = Number.isNaN(last) ? y : last;
      column = x;
    }
    low = Math.min(low, y);
    high = Math.max(high, y);
    last = y;
  }
  pen.globalAlpha = 1;
}

/** @param {Sheet} sheet @param {string} color @param {Span[]} centres @param {number} radius in em */
export function drawDots(sheet, color, centres, radius) {
  const size = radius * sheet.theme.size;
  fill(sheet, { color }, () => {
    for (const [x, y] of centres) {
      sheet.pen.moveTo(x + size, y);
      sheet.pen.arc(x, y, size, 0, 2 * Math.PI);
    }
  });
}

/** @param {Sheet} sheet @param {number} x @param {number} y */
export function drawStar(sheet, x, y) {
  const { pen, theme } = sheet;
  const trace = () => {
    for (let corner = 0; corner < 10; corner++) {
      const [radius, angle] = [theme.size * (corner % 2 ? 0.28 : 0.66), (corner * Math.PI) / 5];
      pen.lineTo(x + radius * Math.sin(angle), y - radius * Math.cos(angle));
    }
    pen.closePath();
  };
  fill(sheet, { color: "#f5c518" }, trace);
  stroke(sheet, { color: theme.ink, alpha: 0.7 }, trace);
}
