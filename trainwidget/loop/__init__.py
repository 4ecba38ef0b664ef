"""What every loop has: its position, metric log, rates, state and place in the data."""
