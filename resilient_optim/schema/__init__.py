"""Slot declarations, the snapshot model and errors, with no import of torch."""
