"""The optimizers, and the bridge between any live optimizer and a snapshot."""
