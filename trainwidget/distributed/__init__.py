"""One run in several processes, or in one of its own."""
