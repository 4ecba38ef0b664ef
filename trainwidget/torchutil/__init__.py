"""Tensors, randomness, modes and weights. It knows torch, and no loop."""
