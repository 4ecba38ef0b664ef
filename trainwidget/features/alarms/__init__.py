"""Divergence: detecting a loss that explodes or is not finite, and rescuing the run."""
