"""Our optimizers and checkpoints in Transformers, Accelerate and Lightning.

Each of the modules `transformers`, `accelerate` and `lightning` imports the library of its name,
and nothing else in the package imports them. See `docs/trainers.md`.
"""
