"""The demonstration behind `roptim demo`."""
