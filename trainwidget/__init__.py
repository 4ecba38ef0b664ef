"""Steer PyTorch training from a Jupyter notebook."""
