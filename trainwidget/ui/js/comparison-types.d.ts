// What sharing/comparison.py writes.

/** A cell has its text, and the number that it sorts by. */
interface RunRow {
  name: string;
  color: string;
  cells: [string, number | null][];
}

/** A curve is named "index of its run//series". */
interface Compared {
  columns: string[];
  /** How many of the columns, from the first, are results. */
  figures: number;
  rows: RunRow[];
  shared: string[];
  series: { name: string; percent: boolean; strip: boolean; dots: boolean }[];
  undrawn: number;
  skipped: string[];
  live: boolean;
  wild: string[];
  versions: string[];
  /** The runs whose curves come anew. */
  stale: number[];
  curves: Piece[];
  /** The zoom that they are for. */
  span?: Span | null;
}
