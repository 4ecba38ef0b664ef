"""Undo: snapshots of a loop's state, and the commands that return to them.

- To **rewind** is to return exactly: load a snapshot, and retrain from it up to the wanted step.
- To **roll back** is to load only the weights and the optimizer, while the data goes on.
- To **go back** is to rewind where the loop can, and otherwise to roll back.
"""
