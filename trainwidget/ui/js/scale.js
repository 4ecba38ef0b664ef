/** @param {number} value @param {number} low @param {number} high */
export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** @param {Span} values @param {Span} pixels @param {boolean} log @returns {Axis} */
export function axisOf([low, high], [start, end], log) {
  const [a, b] = log ? [Math.log10(low), Math.log10(high)] : [low, high];
  const slope = (end - start) / (b - a);
  return {
    low,
    high,
    log,
    at: (value) => start + ((log ? Math.log10(value) : value) - a) * slope,
    from: (pixel) => (log ? 10 ** (a + (pixel - start) / slope) : a + (pixel - start) / slope),
  };
}

/** The first round number that is not below `value`. @param {number} value @param {number[]} rounds */
export function roundUp(value, rounds) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * (rounds.find((round) => round * power >= value) ?? 10);
}

/**
 * About `count` round values along an axis, and at least two: one alone gives no scale.
 * @param {Axis} axis @param {number} count @returns {number[]}
 */
export function ticksOf(axis, count, least = 0) {
  const ticks = roundValues(axis, count, least);
  return ticks.length < 2 && count < 20 ? ticksOf(axis, 1.3 * count + 0.1, least) : ticks;
}

/** @param {Axis} axis @param {number} count @param {number} least */
function roundValues({ low, high, log }, count, least) {
  const ticks = [];
  if (log && high / low > 5) {
    const decades = Math.log10(high / low);
    const stride = Math.ceil(decades / Math.max(count, 2));
    const multiples =
      decades * 3 <= count + 1 ? [1, 2, 5] : decades * 2 <= count + 1 ? [1, 3] : [1];
    for (
      let power = stride * Math.floor(Math.log10(low) / stride);
      10 ** power <= high;
      power += stride
    ) {
      ticks.push(...multiples.map((multiple) => multiple * 10 ** power));
    }
    return ticks.filter((tick) => tick >= low && tick <= high);
  }
  const gap = Math.max(roundUp((high - low) / count, [1, 2, 5]), least);
  const first = Math.ceil(low / gap);
  for (let n = 0; n <= count + 1 && (first + n) * gap <= high + gap * 1e-9; n++)
    ticks.push((first + n) * gap);
  return ticks;
}

/** @param {number[][]} curves @returns {Span | null} */
export function fullRange(curves) {
  let [least, most] = [Infinity, -Infinity];
  for (const curve of curves) {
    for (const value of curve) {
      if (!Number.isFinite(value)) continue;
      if (value < least) least = value;
      if (value > most) most = value;
    }
  }
  return least <= most ? [least, most] : null;
}

/**
 * The range that leaves out spikes. It follows `calm_range` in core/present/curves.py, which says why.
 * @param {number[][]} curves @returns {Span | null}
 */
export function calmRange(curves) {
  const finite = curves
    .map((curve) => curve.filter(Number.isFinite))
    .filter((curve) => curve.length);
  const full = fullRange(finite);
  if (!full) return null;
  const core = finite.flatMap((curve) => {
    const ranked = Float64Array.from(curve).sort();
    const margin = Math.ceil(0.15 * (curve.length - 1));
    return [curve[0], ranked[margin], ranked[curve.length - 1 - margin]];
  });
  let [low, high] = [Math.min(...core), Math.max(...core)];
  if (low === high) return full;
  const ends = finite.map((curve) => curve[curve.length - 1]);
  const near = ends.filter(
    (end) => end >= low - 10 * (high - low) && end <= high + 10 * (high - low),
  );
  [low, high] = [Math.min(low, ...near), Math.max(high, ...near)];
  const span = high - low;
  return [
    full[0] >= low - span ? full[0] : low - span / 4,
    full[1] <= high + span ? full[1] : high + span / 4,
  ];
}

/** A range with a margin, and with some height even if it had none. @param {Span} range @returns {Span} */
export function padded([low, high]) {
  const margin =
    high - low > Math.abs(high) * 1e-7 ? (high - low) * 0.08 : Math.abs(high) * 0.1 || 0.5;
  return [low - margin, high + margin];
}

/** The index of the step nearest to `step`, or -1. @param {number[]} steps @param {number} step */
export function nearest(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return high >= 0 && step - steps[low] < steps[high] - step ? low : high;
}
