"""The features. Each is written once, for every loop that supplies what it needs."""
