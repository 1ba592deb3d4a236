"""Matching, planning and reshaping of state. Does no I/O of its own."""
