"""Combine several snapshots into one, by union or by average."""
