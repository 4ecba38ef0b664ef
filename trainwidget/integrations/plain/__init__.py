"""A loop that the user wrote."""
