const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 2 });

/** @param {number} step */
export function stepText(step) {
  return WHOLE.format(step);
}

/** @param {number} step @param {Axis} axis */
export function stepTick(step, axis) {
  return axis.high >= 1e5 && axis.high - axis.low > axis.high / 10
    ? COMPACT.format(step)
    : stepText(step);
}

/** @param {number} value @param {number} digits */
function scientific(value, digits) {
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** As people write a rate: 0.1, 3e-4. @param {number} rate */
export function rateText(rate) {
  return rate === 0 || Math.abs(rate) >= 0.1
    ? tickText(Number(rate.toPrecision(3)))
    : scientific(rate, 3);
}

/** @param {number} value */
export function tickText(value) {
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e5)
    ? scientific(value, 3)
    : String(Number(value.toPrecision(5)));
}

/** @param {Chart} chart @param {number} value */
export function valueText(chart, value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "∞" : "−∞";
  if (chart.strip) return rateText(value);
  if (chart.percent && value >= 0 && value <= 1) return `${(100 * value).toFixed(1)}%`;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e5)) return scientific(value, 3);
  return size >= 1000 ? stepText(value) : value.toPrecision(size >= 1 ? 4 : 3);
}
