"""Snapshots to and from files."""
