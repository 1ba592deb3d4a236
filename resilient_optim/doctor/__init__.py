"""`roptim doctor`: evidence that the optimizers are right, and how fast, on this machine."""
