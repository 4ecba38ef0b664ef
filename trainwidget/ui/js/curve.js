// New points are thinned and smoothed here as core/present/thinning.py does it for whole curves.

const WIDEST_MEAN = 128;
const FEW = 7;

/**
 * @param {Curve} curve
 * @param {Float64Array} steps
 * @param {Float64Array} values those of the steps, after `before` earlier ones
 * @param {Addition} addition
 */
export function addPoints(curve, steps, values, { first, before, buckets, noisy }) {
  for (const i of keptIndices(values.subarray(before), buckets)) {
    curve.steps.push(steps[i]);
    curve.values.push(values[before + i]);
    curve.smooth.push(noisy ? smoothedAt(values, before + i, first + i) : values[before + i]);
  }
}

/**
 * Of each bucket the lowest, the highest and a non-finite value, and the last of all.
 * @param {Float64Array} values @param {number} buckets
 */
function keptIndices(values, buckets) {
  if (values.length <= 2 * buckets) return [...values.keys()];
  const kept = new Set([values.length - 1]);
  const width = Math.ceil(values.length / buckets);
  for (let start = 0; start < values.length; start += width) {
    let [lowest, highest, odd] = [-1, -1, -1];
    for (let i = start; i < Math.min(start + width, values.length); i++) {
      if (!Number.isFinite(values[i])) {
        odd = i;
      } else {
        if (lowest < 0 || values[i] < values[lowest]) lowest = i;
        if (highest < 0 || values[i] > values[highest]) highest = i;
      }
    }
    for (const i of [lowest, highest, odd]) if (i >= 0) kept.add(i);
  }
  return [...kept].sort((a, b) => a - b);
}

/** @param {Float64Array} values @param {number} at @param {number} place its index in the series */
function smoothedAt(values, at, place) {
  const reach = Math.floor(Math.min(place / 8, Math.sqrt(place), WIDEST_MEAN - 1, at));
  let [sum, size, count, largest] = [0, 0, 0, 0];
  for (let i = at - reach; i <= at; i++) {
    let value = values[i];
    if (!Number.isFinite(value)) continue;
    // The largest is kept out of the sums, where it could swallow the others' digits.
    if (Math.abs(value) > Math.abs(largest)) [value, largest] = [largest, value];
    sum += value;
    size += Math.abs(value);
    count++;
  }
  return reach >= FEW && Math.abs(largest) > size ? sum / (count - 1) : (sum + largest) / count;
}
