"""The public verbs: save, load, read and rebind."""
