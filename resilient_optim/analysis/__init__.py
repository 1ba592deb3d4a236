"""Summaries and comparisons of checkpoints, as data and as text."""
