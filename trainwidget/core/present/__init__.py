"""What to draw and what to say about a run, as data."""
