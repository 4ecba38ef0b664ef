"""Reading tables: from arrays and frames as people hold them to numbers."""
