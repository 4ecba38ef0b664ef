"""Going back: the snapshots, and the commands that return to them."""
