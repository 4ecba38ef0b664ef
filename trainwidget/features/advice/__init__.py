"""What to do with the rate: try several, find one, or cool it down."""
