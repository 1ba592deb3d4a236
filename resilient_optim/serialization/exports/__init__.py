"""Write snapshots in the formats that stock PyTorch loads."""
