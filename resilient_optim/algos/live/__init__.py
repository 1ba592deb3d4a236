"""Between live optimizers and models on one side and snapshots on the other."""
