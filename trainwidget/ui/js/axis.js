// The charts work in the run's steps whatever their horizontal axis shows. A scale says where
// each step lies on it. core/present/axes.py makes the scales.

import { element } from "./dom.js";
import { stepText, stepTick, tickText } from "./format.js";
import { axisOf, clamp, nearest, ticksOf } from "./scale.js";

/** @type {Scale} */
export const BY_STEP = { x: "step", at: (step) => step, stepAt: (place) => place };

/** @param {AxisName} x @param {number[]} steps @param {number[]} places @returns {Scale} */
export function scaleOf(x, steps, places) {
  /** @param {number[]} from @param {number[]} to @returns {(value: number) => number} */
  const between = (from, to) => (value) => {
    const near = nearest(from, value);
    const i = clamp(from[near] > value ? near - 1 : near, 0, from.length - 2);
    return to[i] + ((value - from[i]) * (to[i + 1] - to[i])) / (from[i + 1] - from[i]);
  };
  return { x, at: between(steps, places), stepAt: between(places, steps) };
}

/** Between steps and pixels. @param {Scale} scale @param {Span} steps @param {Span} pixels @returns {Axis} */
export function stepAxis(scale, [low, high], pixels) {
  const line = axisOf([scale.at(low), scale.at(high)], pixels, false);
  if (scale === BY_STEP) return line;
  return {
    low,
    high,
    log: false,
    at: (step) => line.at(scale.at(step)),
    from: (pixel) => scale.stepAt(line.from(pixel)),
  };
}

/** The unit of time for an axis of that many seconds. @param {number} seconds @returns {[string, number]} */
export function timeUnit(seconds) {
  return seconds >= 3 * 3600 ? ["h", 3600] : seconds >= 3 * 60 ? ["min", 60] : ["s", 1];
}

/** @param {Scale} scale @param {Axis} x @param {number} count @returns {import("./sheet.js").Tick[]} */
export function ticksAlong(scale, x, count) {
  if (scale.x === "step")
    return ticksOf(x, count, 1).map((step) => [x.at(step), stepTick(step, x)]);
  const [low, high] = [x.low, x.high].map(scale.at);
  const [name, unit] = scale.x === "time" ? timeUnit(high - low) : ["", 1];
  const line = axisOf([low / unit, high / unit], [x.at(x.low), x.at(x.high)], false);
  return ticksOf(line, count, scale.x === "epoch" && high - low >= 3 ? 1 : 0).map((place) => [
    line.at(place),
    `${tickText(place)} ${name}`.trim(),
  ]);
}

/** Such as "step 1,200", "epoch 2.5" or "3:20". @param {Scale} scale @param {number} step */
export function placeText(scale, step) {
  const place = scale.at(step);
  if (scale.x === "step") return `step ${stepText(place)}`;
  if (scale.x === "epoch") return `epoch ${Number(place.toFixed(2))}`;
  if (place < 60) return `${Number(place.toPrecision(3))} s`;
  const whole = Math.round(place);
  const [hours, ...rest] = [whole / 3600, (whole / 60) % 60, whole % 60].map(Math.floor);
  const [minutes, seconds] = rest.map((part) => String(part).padStart(2, "0"));
  return hours ? `${hours}:${minutes}:${seconds}` : `${rest[0]}:${seconds}`;
}

/** @param {AxisName} chosen @param {(x: AxisName) => void} choose */
export function axisMenu(chosen, choose) {
  const options = ["step", "epoch", "time"].map((x) => new Option(`By ${x}`, x));
  const menu = element("select", "tw-axis", ...options);
  menu.value = chosen;
  menu.title = "The horizontal axis. Time leaves out pauses";
  menu.setAttribute("aria-label", "Horizontal axis");
  menu.addEventListener("change", () => choose(/** @type {AxisName} */ (menu.value)));
  return menu;
}
