"""`save`, `load`, `rebind` and `CheckpointManager`, in one process or on several ranks."""
