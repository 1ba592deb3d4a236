"""A directory of checkpoints: its listing, history, retention and garbage collection."""
