import { BY_STEP, scaleOf, timeUnit } from "./axis.js";
import { addPoints } from "./curve.js";
import { roundUp } from "./scale.js";

export const KEPT_EVENTS = 2000;
const JUMPS = [1, 1.5, 2, 3, 4, 5, 7.5];
const ENDED = ["finished", "stopped", "failed"];

/** What this view knows of the run. */
export class Store {
  /** @type {Facts} */
  run = {
    state: "",
    halting: "",
    latest: {},
    step: 0,
    position: "",
    pace: "",
    notice: "",
    reopen: "",
    peakShare: 1,
    wild: [],
    forked: false,
    printed: 0,
    bands: [],
    phases: [],
    best: null,
    ahead: [],
    earliest: null,
    obstacles: {},
    sweep: null,
    charts: [],
    undrawn: "",
    hasEpochs: true,
    facts: [],
    code: "",
    ghosts: [],
    branches: [],
    undo: null,
    untracked: null,
    snapshots: [],
    stepSeconds: 0,
  };
  /** The curves as they were sent, and their scales. @type {Curve[]} */
  received = [];
  /** Those to draw. Other runs and branches are moved to the steps that lie where theirs do. @type {Curve[]} */
  curves = [];
  scale = BY_STEP;
  /** The axis that is asked for. @type {AxisName} */
  x = "step";
  /** @type {RunEvent[]} */
  events = [];
  /** The stretches that were rolled back: after the first step, up to the second. @type {Span[]} */
  takenBack = [];

  get ended() {
    return ENDED.includes(this.run.state);
  }

  /** @param {Frame} frame @param {Bytes} [bytes] */
  apply(frame, bytes) {
    Object.assign(
      this.run,
      Object.fromEntries(Object.entries(frame).filter(([key]) => key in this.run)),
    );
    if (frame.events) {
      this.events = [...(frame.events.reset ? [] : this.events), ...frame.events.rows].slice(
        -KEPT_EVENTS,
      );
      this.takenBack = this.events.flatMap(({ to, step }) => (to == null ? [] : [[to, step]]));
    }
    if ("window" in frame) [this.received, this.curves] = [[], []];
    if (!frame.curves || !bytes) return;
    // Front ends differ in the kind of buffer they hand over, and it need not be aligned.
    const numbers = new Float64Array(
      ArrayBuffer.isView(bytes)
        ? bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength)
        : bytes,
    );
    let read = 0;
    /** @param {number} count */
    const take = (count) => numbers.subarray(read, (read += count));
    for (const { name, age, count, added } of frame.curves) {
      let curve = this.received.find((each) => each.name === name && each.age === age);
      if (!curve) this.received.push((curve = { name, age, steps: [], values: [], smooth: [] }));
      if (added) addPoints(curve, take(count), take(added.before + count), added);
      else
        [curve.steps, curve.values, curve.smooth] = [
          [...take(count)],
          [...take(count)],
          [...take(count)],
        ];
    }
    this.place(this.x);
  }

  /** The scale of the run or branch that a curve is from. @param {AxisName} x */
  scaleFor(x, { name, age } = { name: "", age: 0 }) {
    const run = name.includes("//") ? name.slice(0, name.lastIndexOf("//") + 2) : "";
    const sent = this.received.find((each) => each.name === `${run}@${x}` && each.age === age);
    return sent && scaleOf(x, sent.steps, sent.values);
  }

  /** Lays the curves along an axis, or along the steps until that has a scale. @param {AxisName} x */
  place(x, scale = this.scaleFor(x) ?? BY_STEP) {
    [this.x, this.scale] = [x, scale];
    const curves = this.received.filter(({ name }) => !/(^|\/\/)@(epoch|time)$/.test(name));
    this.curves = curves.flatMap((curve) => {
      if (scale === BY_STEP || !(curve.age || curve.name.includes("//"))) return [curve];
      const own = this.scaleFor(x, curve);
      return own
        ? [{ ...curve, steps: curve.steps.map((step) => scale.stepAt(own.at(step))) }]
        : [];
    });
  }

  /** @param {string} name */
  curve(name, age = 0) {
    return this.curves.find((curve) => curve.name === name && curve.age === age);
  }

  /** The present value of a series, whatever part of it is in view. @param {string} name @param {boolean} smoothed */
  latest(name, smoothed) {
    const curve = this.curve(name);
    const sent = Object.hasOwn(this.run.latest, name) && this.run.latest[name].map(Number);
    const [value, smooth] = sent || [curve?.values.at(-1), curve?.smooth.at(-1)];
    return smoothed && Number.isFinite(value) ? smooth : value;
  }

  /** The name and colour of a ghost's curve. @param {Curve} curve */
  branchOf({ age }) {
    return this.run.ghosts[age - 1] ?? { name: "", color: "gray", headroom: 2 };
  }

  /** @param {string} name */
  ghosts(name) {
    return this.curves.filter((curve) => curve.name === name && curve.age > 0);
  }

  /**
   * The steps to show without a zoom. The plan's end keeps the axis still; failing that, or while
   * that end is too far to see the curve, the axis grows in a few jumps.
   * @returns {Span}
   */
  extent() {
    const reach = Math.max(this.run.step, ...this.curves.map((curve) => curve.steps.at(-1) ?? 0));
    if (this.ended) return [0, Math.max(reach, 1)];
    if (this.scale.x === "time") {
      // When the plan will end is only a guess, which would keep the axis trembling.
      const seconds = Math.max(1.05 * this.scale.at(reach), 1);
      const [, unit] = timeUnit(seconds);
      return [0, this.scale.stepAt(unit * roundUp(seconds / unit, JUMPS))];
    }
    const { bands, ahead } = this.run;
    const planned = Math.max(
      0,
      ...bands.map((band) => band.end ?? band.start),
      ahead.at(-1)?.[0] ?? 0,
    );
    if (planned > 0 && planned >= reach) {
      const roomy = roundUp(Math.max(reach * 1.2, 200), [1, 2, 5]);
      return [0, planned <= 1.5 * roomy ? planned : roomy];
    }
    return [0, roundUp(Math.max(reach * 1.05, 10), JUMPS)];
  }
}
