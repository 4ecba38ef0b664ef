// What ui/comparison.py writes.

/** A cell has its text, and the number that it sorts by. */
interface RunRow {
  name: string;
  color: string;
  cells: [string, number | null][];
}

/** A curve is named "index of its row//series", or for a group "index@axis//series". */
interface Compared {
  columns: string[];
  /** How many of the columns, from the first, are results. */
  figures: number;
  rows: RunRow[];
  shared: string[];
  grouped: boolean;
  /** The config that differs within a group. */
  averaged: string[];
  /** Each line is drawn once for every row. */
  charts: Chart[];
  undrawn: string;
  skipped: string[];
  live: boolean;
  wild: string[];
  versions: string[];
  /** The runs whose curves come anew. */
  stale: number[];
  curves: Piece[];
  /** The axis and the zoom that they are for. */
  asked?: [AxisName, Span | null];
}
