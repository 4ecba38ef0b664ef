"""From what users hold to batches, and a pass over them that can be gone back to."""
