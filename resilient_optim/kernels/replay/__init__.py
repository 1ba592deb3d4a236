"""Launches that are recorded once, and run again at each step."""
