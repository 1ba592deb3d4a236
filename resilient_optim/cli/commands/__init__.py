"""One module for each command, which defines `command`. Heavy imports go inside it."""
