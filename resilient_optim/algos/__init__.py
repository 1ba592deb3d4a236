"""The optimizers, and the base classes that their authors import."""
