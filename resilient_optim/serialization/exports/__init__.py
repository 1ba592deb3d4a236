"""A way out: snapshots in the formats that stock PyTorch loads."""
