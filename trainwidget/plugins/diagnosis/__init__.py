"""Why a run does not learn: overhear some real steps, and experiment on them without a trace."""
