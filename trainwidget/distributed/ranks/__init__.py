"""One run on several ranks. Each runs the same loop; what differs from one process is here."""
