"""Lazy references to tensors, their rows across ranks, and values in a storable form."""
