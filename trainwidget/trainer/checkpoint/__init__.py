"""The trainer's checkpoints: when they are due, what is in them, and resuming."""
