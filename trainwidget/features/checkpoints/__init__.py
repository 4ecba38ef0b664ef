"""A run's folder and its checkpoints: when they are due, what is in them, and resuming."""
