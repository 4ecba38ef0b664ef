"""The trainer, its loop and the parts around it."""
