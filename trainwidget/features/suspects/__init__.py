"""Samples that hurt: ranking the training set, and dropping some of it."""
