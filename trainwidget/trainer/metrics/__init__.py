"""What is measured, recorded and judged."""
