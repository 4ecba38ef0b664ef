"""The checks, a family to a file."""
