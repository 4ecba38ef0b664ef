"""The one command path: how a command reaches a loop, and the run's state."""
