"""Write a checkpoint and commit it atomically, alone or as a step of a run."""
