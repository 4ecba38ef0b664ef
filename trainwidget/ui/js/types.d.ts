// The shapes that cross the wire (frames.py writes them) and those that the files share.

interface Model {
  get(name: string): any;
  on(event: string, listener: (...args: any[]) => void): void;
  off(event: string, listener: (...args: any[]) => void): void;
  send(message: object): void;
  /** In JupyterLab its `context` is the notebook's. */
  widget_manager?: any;
}

/** A sample's `time`, the `seconds` that it covers, and its figures. */
type SystemRow = Record<string, number>;

interface Options {
  pictureId: string;
  x: AxisName;
  smooth: boolean;
  palette: string[];
  more: boolean;
  rewind: boolean;
  follows: boolean;
}

type AxisName = "step" | "epoch" | "time";
type Span = [number, number];
type Bytes = DataView | Uint8Array | ArrayBuffer;

interface Line {
  name: string;
  label: string;
  color: string;
  dash: number[];
  noisy: boolean;
  dots: boolean;
}
interface Chart {
  title: string;
  lines: Line[];
  levels: Record<string, number>;
  percent: boolean;
  strip: boolean;
}
interface Band {
  name: string;
  start: number;
  end: number | null;
}
interface Phase {
  name: string;
  start: number | null;
  steps: number | null;
  over: boolean;
  hint: string;
}
interface Best {
  name: string;
  epoch: number;
  step: number;
  value: number | null;
  beaten: boolean;
}
interface Sweep {
  step: number;
  lr: number | null;
  rates: number[];
  losses: (number | null)[];
}
interface RunEvent {
  step: number;
  text: string;
  kind: string;
  source: string;
  mark: string | null;
  symbol: string;
}
interface Epoch {
  epoch: number;
  cells: Record<string, string>;
}
interface Rows<Row> {
  reset: boolean;
  rows: Row[];
}

/**
 * Heads a run of 64-bit floats in a frame's buffer. A whole curve has `count` steps, values and
 * smoothed values. An addition has `count` steps, then `before` earlier values and `count` new ones.
 */
interface Piece {
  name: string;
  age: number;
  count: number;
  added?: Addition;
}
interface Addition {
  first: number;
  before: number;
  buckets: number;
  noisy: boolean;
}

/** What a frame replaces whole. */
interface Facts {
  state: string;
  /** "pausing" or "stopping" while the loop has not come round to that, or "waiting". */
  halting: string;
  /** By curve, its present value as it is and smoothed, where that is not its last point. */
  latest: Record<string, [string, string]>;
  step: number;
  position: string;
  pace: string;
  notice: string;
  /** The code that shows the run from its folder, if it has one. */
  reopen: string;
  /** The present rate, as a share of the highest that the schedule will reach. */
  peakShare: number;
  /** The curves of other runs that blew up. They have no say in a chart's range. */
  wild: string[];
  printed: number;
  bands: Band[];
  phases: Phase[];
  best: Best | null;
  ahead: Span[];
  earliest: number | null;
  obstacles: { rewind?: string | null; set_lr?: string | null };
  sweep: Sweep | null;
  charts: Chart[];
  /** A line on the series that have no chart. */
  undrawn: string;
  hasEpochs: boolean;
  facts: string[];
  code: string;
}

interface Frame extends Partial<Facts> {
  view: string;
  number: number;
  answer: boolean;
  /** Present when the curves start afresh. */
  window?: Span | null;
  curves?: Piece[];
  events?: Rows<RunEvent>;
  epochs?: Rows<Epoch>;
  output?: string;
  system?: SystemRow[];
  scenes?: ViewScene[];
  samples?: SampleNews[];
}

/** `age` is 0 for the current branch, and counts back through the abandoned ones. */
interface Curve {
  name: string;
  age: number;
  steps: number[];
  values: number[];
  smooth: number[];
}

/** How one view looks at the run. */
interface Lens {
  x: AxisName;
  window: Span | null;
  log: boolean;
  smooth: boolean;
  cursor: number | null;
  drag: Span | null;
  rewind: number | null;
}

interface Theme {
  ink: string;
  muted: string;
  grid: string;
  paper: string;
  alarm: string;
  font: string;
  size: number;
}

/** Between a run's steps and their places on the horizontal axis. */
interface Scale {
  x: AxisName;
  at(step: number): number;
  stepAt(place: number): number;
}

/** Between values and pixels. */
interface Axis {
  low: number;
  high: number;
  log: boolean;
  at(value: number): number;
  from(pixel: number): number;
}

/** A canvas that is ready to draw on, with the edges of its plot. */
interface Sheet {
  pen: CanvasRenderingContext2D;
  theme: Theme;
  left: number;
  right: number;
  top: number;
  bottom: number;
}
