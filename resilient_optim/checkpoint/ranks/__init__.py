"""Save and load on all ranks of a process group, with the same outcome on each."""
