import { stepAxis, ticksAlong } from "./axis.js";
import { rateText, tickText } from "./format.js";
import { axisOf, calmRange, clamp, fullRange, nearest, padded, ticksOf } from "./scale.js";
import {
  clipped,
  drawAxes,
  drawBand,
  drawDense,
  drawDots,
  drawPath,
  drawSmooth,
  drawStar,
  fill,
  horizontals,
  verticals,
  write,
  writeOver,
} from "./sheet.js";
import { Store } from "./store.js";

/** @typedef {{sheet: Sheet, chart: Chart, store: Store, lens: Lens, x: Axis, y: Axis}} Scene */

/**
 * Draws one chart, and returns its step axis.
 * @param {Sheet} sheet @param {Chart} chart @param {Store} store @param {Lens} lens
 */
export function paintChart(sheet, chart, store, lens) {
  // The phases are named on a line of their own, where no curve or mark can reach.
  if (namesPhases(chart, store)) sheet.top += Math.round(1.1 * sheet.theme.size);
  const x = stepAxis(store.scale, lens.window ?? store.extent(), [sheet.left, sheet.right]);
  const scene = { sheet, chart, store, lens, x, y: valueAxis(sheet, chart, store, lens, x) };
  paintBands(scene);
  paintTakenBack(scene);
  paintAxes(scene);
  clipped(sheet, () => {
    const levels = Object.values(chart.levels).map(scene.y.at);
    horizontals(sheet, { color: sheet.theme.muted, dash: [7, 4] }, levels);
    for (const line of chart.lines) paintSpread(scene, line);
    // Ghosts are thin, and show only on top. On the strip they would cover an equal rate.
    const painters = chart.strip ? [paintGhosts, paintLine] : [paintLine, paintGhosts];
    for (const paint of painters) for (const line of chart.lines) paint(scene, line);
    if (chart.strip) paintAhead(scene);
  });
  for (const line of chart.lines) paintOutliers(scene, line);
  paintMarks(scene);
  nameLevels(scene);
  paintBest(scene);
  paintPointer(scene);
  return x;
}

/** @param {Chart} chart @param {Store} store */
function namesPhases(chart, { run }) {
  return run.phases.length > 1 && chart === run.charts[0];
}

/** @param {Sheet} sheet @param {Chart} chart @param {Store} store @param {Lens} lens @param {Axis} x */
function valueAxis(sheet, chart, store, lens, x) {
  const names = chart.lines.map((line) => line.name);
  /** The line that a curve is, or that it is the edge of a band around. @param {Curve} curve */
  const lineOf = ({ name }) => (names.includes(name) ? name : name.replace(/@(low|high)$/, ""));
  const drawn = store.curves.filter((curve) => names.includes(lineOf(curve)));
  const tame = drawn.filter((curve) => lens.log || !store.run.wild.includes(lineOf(curve)));
  const curves = tame.length ? tame : drawn;
  /** What was rolled back is often a blow-up, and is shown whole only in a zoom. @param {number} step */
  const counts = (step) =>
    lens.window
      ? step >= x.low && step <= x.high
      : !store.takenBack.some(([from, to]) => step > from && step <= to);
  /** @param {Curve} curve */
  const inView = ({ steps, values }) => {
    const all = !lens.window && (chart.percent || !store.takenBack.length);
    const kept = all ? values : values.filter((_, i) => counts(steps[i]));
    return kept.length ? kept : values;
  };
  const live = curves.filter((curve) => !curve.age).map(inView);
  // The strip shows the rates that were tried beside this one whole, and leaves a ruinous one out.
  const highest = chart.strip ? 5 * (fullRange(live)?.[1] || Infinity) : Infinity;
  const branches = curves.filter(
    (curve) => curve.age && (!chart.strip || inView(curve).every((value) => value <= highest)),
  );
  const ghosts = branches.map(inView);
  const ahead = chart.strip
    ? store.run.ahead.filter(([step]) => step <= x.high && step >= x.low)
    : [];
  const extras = [
    ...Object.values(chart.levels).map((level) => [level]),
    ahead.map(([, rate]) => rate),
  ];
  const log =
    lens.log && !chart.percent && [...live, ...ghosts].some((values) => values.some((v) => v > 0));
  /** @param {number[][]} all */
  const scaled = (all) => (log ? all.map((values) => values.map(Math.log10)) : all);
  // Whoever zooms in on a spike wants to see all of it.
  const rangeOf = chart.strip || chart.percent || lens.window ? fullRange : calmRange;
  const own = rangeOf(scaled([...live, ...extras]));
  // A ghost may stretch the axis, unless it was ruined and would flatten the curve.
  const bounded = own && live.length && !chart.percent && !chart.strip;
  const spread = bounded ? own[1] - own[0] || Math.abs(own[1]) : Infinity;
  const sound = scaled(ghosts).filter((values, i) => {
    const room = spread * store.branchOf(branches[i]).headroom;
    return !bounded || (rangeOf([values])?.[1] ?? 0) <= own[1] + room;
  });
  const all = sound.length ? rangeOf([...scaled([...live, ...extras]), ...sound]) : own;
  /** @type {Span} */
  const range =
    own && all ? [Math.max(all[0], own[0] - spread), all[1]] : (all ?? [0, 1]);
  if (own && all) [range[0], range[1]] = [Math.min(range[0], own[0]), Math.max(range[1], own[1])];
  let [low, high] = padded(range);
  if (!log && range[0] >= 0) low = chart.strip ? 0 : Math.max(low, 0);
  if (chart.percent && range[1] <= 1) high = Math.min(high, 1 + (1 - low) * 0.03);
  return axisOf(log ? [10 ** low, 10 ** high] : [low, high], [sheet.bottom, sheet.top], log);
}

/** @param {Scene} scene */
function paintAxes({ sheet, chart, store, lens, x, y }) {
  const em = sheet.theme.size;
  const percent = chart.percent && y.high < 1.5;
  /** @param {number} value */
  const label = (value) =>
    percent ? `${tickText(100 * value)}%` : (chart.strip ? rateText : tickText)(value);
  const [columns, rows] = [
    (sheet.right - sheet.left) / (5.5 * em),
    (sheet.bottom - sheet.top) / (2.4 * em),
  ];
  drawAxes(
    sheet,
    ticksAlong(store.scale, x, clamp(columns, 2, 10)),
    ticksOf(y, clamp(rows, 2.7, 7)).map((value) => [y.at(value), label(value)]),
  );
  // Times have their unit. An axis that has no scale yet must not pass for the chosen one.
  if (lens.x !== "step" && store.scale.x !== "time")
    write(sheet, store.scale.x, sheet.left - 0.8 * em, sheet.bottom + 1.15 * em, "right");
}

/** @param {Scene} scene */
function paintBands({ sheet, chart, store, x }) {
  const { pen, theme, left, right, top, bottom } = sheet;
  if (store.run.phases.length < 2) return;
  store.run.bands.forEach((band, index) => {
    const [from, to] = [band.start, band.end ?? Infinity].map((step) =>
      clamp(x.at(step), left, right),
    );
    if (index % 2)
      fill(sheet, { color: theme.ink, alpha: 0.04 }, () =>
        pen.rect(from, top, to - from, bottom - top),
      );
    if (namesPhases(chart, store) && pen.measureText(band.name).width + theme.size < to - from)
      write(sheet, band.name, (from + to) / 2, top - 1.1 * theme.size, "center");
  });
}

/** @param {Scene} scene */
function paintTakenBack({ sheet, store, x }) {
  const { pen, theme, left, right, top, bottom } = sheet;
  if (!store.takenBack.length) return;
  fill(sheet, { color: theme.alarm, alpha: 0.13 }, () => {
    for (const span of store.takenBack) {
      const [from, to] = span.map((step) => clamp(x.at(step), left, right));
      pen.rect(from, top, to - from, bottom - top);
    }
  });
}

/** @param {Scene} scene */
function nameLevels({ sheet, chart, y }) {
  const em = sheet.theme.size;
  let [right, last] = [0, Infinity];
  for (const [name, level] of Object.entries(chart.levels).sort((a, b) => a[1] - b[1])) {
    const height = y.at(level);
    if (!(height >= sheet.top && height <= sheet.bottom)) continue;
    // The names of levels that lie close together stand side by side.
    if (last - height > 2.8 * em) right = sheet.right - 0.3 * em;
    writeOver(
      sheet,
      name,
      right,
      height + (height < sheet.top + 1.5 * em ? 0.9 : -0.7) * em,
      "right",
    );
    [right, last] = [right - sheet.pen.measureText(name).width - em, height];
  }
}

/** @param {Scene} scene @param {Line} line */
function paintGhosts({ sheet, chart, store, lens, x, y }, line) {
  for (const curve of store.ghosts(line.name)) {
    const { steps, values, smooth } = curve;
    const ink = { color: store.branchOf(curve).color, width: 1.2, alpha: 0.85, dash: line.dash };
    if (steps.length === 1) drawDots(sheet, ink.color, [[x.at(steps[0]), y.at(values[0])]], 0.2);
    else if (line.noisy && lens.smooth) drawSmooth(sheet, ink, steps.map(x.at), smooth.map(y.at));
    else drawPath(sheet, ink, steps.map(x.at), values.map(y.at), chart.strip);
  }
}

/** The band around a group's mean. @param {Scene} scene @param {Line} line */
function paintSpread({ sheet, store, x, y }, { name, color }) {
  const [low, high] = ["low", "high"].map((edge) => store.curve(`${name}@${edge}`));
  if (!low || !high) return;
  /** On a log scale the band may reach below zero. @param {Curve} edge @returns {Span[]} */
  const points = ({ steps, values }) =>
    steps.map((step, i) => [x.at(step), y.log && values[i] <= 0 ? sheet.bottom : y.at(values[i])]);
  drawBand(sheet, { color, alpha: 0.18 }, [...points(low), ...points(high).reverse()]);
}

/** @param {Scene} scene @param {Line} line */
function paintLine({ sheet, chart, store, lens, x, y }, line) {
  const curve = store.curve(line.name);
  if (!curve?.steps.length) return;
  const { color, dash } = line;
  const [xs, ys] = [curve.steps.map(x.at), curve.values.map(y.at)];
  const gap = (xs[xs.length - 1] - xs[0]) / (xs.length - 1);
  const smoothed = line.noisy && lens.smooth;
  if (line.noisy) {
    const ink = { color, alpha: smoothed ? 0.25 : 0.9 };
    (gap < 0.9 ? drawDense : drawPath)(sheet, ink, xs, ys);
  }
  if (smoothed) drawSmooth(sheet, { color, dash, width: 1.7 }, xs, curve.smooth.map(y.at));
  if (!line.noisy) drawPath(sheet, { color, dash, width: 1.7 }, xs, ys, chart.strip);
  if (
    xs.length === 1 ||
    (line.dots && gap > 0.7 * sheet.theme.size) ||
    (line.noisy && !smoothed && gap > 12)
  ) {
    drawDots(
      sheet,
      color,
      xs.map((pixel, i) => [pixel, ys[i]]),
      0.22,
    );
  }
}

/** Where the schedule will take the rate. @param {Scene} scene */
function paintAhead({ sheet, chart, store, x, y }) {
  const now = store.run.step;
  const ahead = store.run.ahead.filter(([step]) => step >= now);
  // The samples are sparse, so the line is led from the present step to the next of them.
  const passed = store.run.ahead.filter(([step]) => step < now).at(-1);
  if (passed && ahead.length) {
    const share = (now - passed[0]) / (ahead[0][0] - passed[0]);
    ahead.unshift([now, passed[1] + share * (ahead[0][1] - passed[1])]);
  }
  const ink = { color: chart.lines[0].color, width: 1.4, alpha: 0.75, dash: [1.5, 2.5] };
  drawPath(
    sheet,
    ink,
    ahead.map(([step]) => x.at(step)),
    ahead.map(([, rate]) => y.at(rate)),
  );
}

/** Flags on the edge for what the axis leaves out. @param {Scene} scene @param {Line} line */
function paintOutliers({ sheet, store, x, y }, line) {
  const { steps, values } = store.curve(line.name) ?? { steps: [], values: [] };
  /** @type {Record<string, number>} */
  const last = {};
  values.forEach((value, i) => {
    const sign = !Number.isFinite(value) ? "✕" : value > y.high ? "▲" : value < y.low ? "▼" : "";
    if (!sign || steps[i] < x.low || steps[i] > x.high) return;
    const pixel = x.at(steps[i]);
    if (pixel - (last[sign] ?? -Infinity) < sheet.theme.size) return;
    last[sign] = pixel;
    const color = sign === "✕" ? sheet.theme.alarm : line.color;
    write(sheet, sign, pixel, sign === "▼" ? sheet.bottom : sheet.top, "center", color);
  });
}

/** @param {Scene} scene */
function paintMarks({ sheet, store, x }) {
  const { theme, bottom } = sheet;
  /** @param {string} mark */
  const ofKind = (mark) => {
    const marked = store.events.filter(
      (e) => e.mark === mark && e.step >= x.low && e.step <= x.high,
    );
    const pixels = [...new Set(marked.map(({ step }) => Math.floor(x.at(step))))];
    return { pixels, symbol: marked[0]?.symbol, alarm: mark === "alarm" };
  };
  const ticks = ofKind("tick").pixels;
  if (ticks.length) verticals(sheet, { color: theme.muted }, ticks, bottom - 0.5 * theme.size);
  const kinds = ["change", "back", "alarm"].map(ofKind).filter(({ pixels }) => pixels.length);
  for (const { pixels, alarm } of kinds)
    verticals(sheet, { color: alarm ? theme.alarm : theme.muted, dash: [2, 3] }, pixels);
  // A sign that would cover one of another kind stands above it.
  /** @type {Span[]} */
  const placed = [];
  for (const { pixels, symbol, alarm } of kinds) {
    const others = [...placed];
    for (const pixel of pixels) {
      const near = others.filter(([other]) => Math.abs(other - pixel) < theme.size);
      const height = Math.min(bottom, ...near.map(([, under]) => under - 1.1 * theme.size));
      placed.push([pixel, height]);
      drawDots(sheet, theme.paper, [[pixel + 0.5, height]], 0.5);
      write(sheet, symbol, pixel + 0.5, height + 0.5, "center", alarm ? theme.alarm : theme.ink);
    }
  }
}

/** @param {Scene} scene */
function paintBest({ sheet, chart, store, x, y }) {
  const { best } = store.run;
  if (best?.value == null || !chart.lines.some((line) => line.name === best.name)) return;
  if (best.step >= x.low && best.step <= x.high && best.value >= y.low && best.value <= y.high) {
    drawStar(sheet, x.at(best.step), y.at(best.value));
  }
}

/** The cursor, the range being dragged, and what a rewind or an undo would take back. @param {Scene} scene */
function paintPointer({ sheet, chart, store, lens, x, y }) {
  const { pen, theme, left, right, top, bottom } = sheet;
  const back = lens.rewind ?? (lens.undoing ? store.run.undo?.step : null);
  const shaded = lens.drag ?? (back == null ? null : [back, store.run.step]);
  if (shaded) {
    const [from, to] = shaded.map((step) => clamp(x.at(step), left, right));
    fill(sheet, { color: theme.ink, alpha: 0.12 }, () =>
      pen.rect(from, top, to - from, bottom - top),
    );
    verticals(sheet, { color: theme.ink }, [from]);
  } else if (lens.cursor !== null && lens.cursor >= x.low && lens.cursor <= x.high) {
    verticals(sheet, { color: theme.muted }, [x.at(lens.cursor)]);
    for (const line of chart.lines) {
      const curve = store.curve(line.name);
      const i = curve && lens.cursor <= store.run.step ? nearest(curve.steps, lens.cursor) : -1;
      if (!curve || i < 0 || curve.steps[i] < x.low || curve.steps[i] > x.high) continue;
      /** @type {Span} */
      const centre = [x.at(curve.steps[i]), clamp(y.at(curve.values[i]), top, bottom)];
      drawDots(sheet, theme.paper, [centre], 0.45);
      drawDots(sheet, line.color, [centre], 0.32);
    }
  }
}
