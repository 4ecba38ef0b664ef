"""The results in docs/results.md, each trained here and held against its target."""
