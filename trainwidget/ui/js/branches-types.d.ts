// What going_back.py adds to a frame.

interface Ghost {
  name: string;
  color: string;
  /** How many times the curves' range it may rise above it, and still stretch the axis. */
  headroom: number;
}
interface BranchRow {
  name: string;
  color: string;
  current: boolean;
  /** Why a click cannot switch to it. */
  obstacle: string | null;
  cells: Record<string, string>;
}

interface Facts {
  /** The latest first: a curve's `age` counts through them from 1. */
  ghosts: Ghost[];
  /** There are other branches, drawn or not. */
  forked: boolean;
  branches: BranchRow[];
  undo: { step: number; text: string } | null;
  /** What undo leaves as it is, and the argument that takes it back too. */
  untracked: { text: string; code: string } | null;
  /** The steps to which a rewind retrains nothing. */
  snapshots: number[];
  stepSeconds: number;
}

interface RunEvent {
  /** For a roll-back, the step whose weights it returned to. */
  to?: number | null;
}

interface Lens {
  /** The pointer or the keyboard is on Undo. */
  undoing?: boolean;
}
