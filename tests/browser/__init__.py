"""Tests in real Jupyter front ends, in Chromium."""
