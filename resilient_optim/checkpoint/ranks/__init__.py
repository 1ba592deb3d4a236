"""Saving and loading as one act of all the ranks of a process group. See `docs/distributed.md`."""
