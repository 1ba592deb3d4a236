"""Move a load's tensors to where they belong: whole, or a few rows at a time."""
