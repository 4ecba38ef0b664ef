"""Run, commands, journal and history. No torch, no widgets."""
