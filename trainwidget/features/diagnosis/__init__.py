"""Why a run does not learn: record some real steps, and experiment on them without a trace."""
