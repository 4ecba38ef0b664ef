"""Planted faults and healthy runs, on real data, in each kind of loop."""
