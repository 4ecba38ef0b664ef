"""The phases of a run, and the learning rate within each."""
