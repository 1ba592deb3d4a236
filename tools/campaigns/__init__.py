"""Fault campaigns against checkpoints. The tests run a small seeded share of each."""
