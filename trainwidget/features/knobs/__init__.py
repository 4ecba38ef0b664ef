"""Values that are turned while a run trains."""
