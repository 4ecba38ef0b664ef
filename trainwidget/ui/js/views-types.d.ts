// What the views send. The Python package trainwidget.views writes these.

interface Scenery {
  index: number;
  title: string;
  caption: string;
  step: number | null;
  /** Left out while it stays the same. */
  backdrop?: Plane | null;
}

type ViewScene = Scenery &
  (
    | { kind: "note" | "error"; content: { text: string } }
    | { kind: "image"; content: { png: string } }
    | { kind: "boundary"; content: Field }
    | { kind: "matrix"; content: Matrix }
    | { kind: "layers"; content: { rows: LayerRow[] } }
    | { kind: "panels"; content: { panels: Panel[]; small?: boolean } }
  );

interface Plane {
  classes: string[];
  x: number[];
  y: number[];
  labels: number[];
  spans: [Span, Span];
  axes: [string, string];
}

/** For each grid point and class, how far its score is behind the best one, times `steps`. */
interface Field {
  size: number;
  behind: string;
  steps: number;
}

interface Matrix {
  classes: string[];
  counts: number[][];
  totals: number[];
}

interface LayerRow {
  name: string;
  kind: string;
  frozen: boolean;
  gradient: number | null;
  update: number | null;
  dead: number | null;
}

interface Trace {
  x: (number | null)[];
  y: (number | null)[];
  color: number | null;
  name: string;
  style: "line" | "dashed" | "dots";
}

interface Panel {
  traces?: Trace[];
  image?: { width: number; height: number; rgba: string };
  text?: string;
  span?: Span;
  axes?: [string, string];
  lines?: string[];
}

/** A name without steps has no samples on this branch. `shown` is left out while it stays. */
interface SampleNews {
  name: string;
  steps: number[];
  shown?: { step: number; png?: string; txt?: string };
}
