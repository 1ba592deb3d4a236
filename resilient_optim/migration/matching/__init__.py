"""Find which saved tensor, and which of its indices, each tensor of the model comes from."""
