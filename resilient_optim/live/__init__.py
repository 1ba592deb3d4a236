"""Capture any torch optimizer and model as a snapshot, and restore them from one."""
