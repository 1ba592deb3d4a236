"""The commands that turn stored checkpoints into others, with no live optimizer."""
