"""A loss that explodes or is not finite: noticing it, finding the cause, and the way back."""
