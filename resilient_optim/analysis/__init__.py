"""Summaries, statistics and comparisons of checkpoints, as data, text and HTML."""
