"""Elementwise update rules, and the backends that run them."""
