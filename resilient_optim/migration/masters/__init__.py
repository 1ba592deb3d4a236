"""Master weights in a snapshot: their values, and how they follow a load."""
