"""One module for each command of `roptim`, with its heavy imports inside the command."""
