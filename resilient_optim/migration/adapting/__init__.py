"""Keeps the function of a model whose adapters, or whose base, changed since the save."""
