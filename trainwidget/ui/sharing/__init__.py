"""Several runs on the same charts, and a run or a comparison as a page of its own."""
