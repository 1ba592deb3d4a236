"""Declarations, the snapshot model and errors. Imports no torch."""
