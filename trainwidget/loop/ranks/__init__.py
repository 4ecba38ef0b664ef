"""One run on several ranks: what keeps them in step, in every loop."""
