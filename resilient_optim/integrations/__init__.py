"""Our optimizers and checkpoints inside other libraries' training loops. See `docs/trainers.md`.

Each of `transformers`, `accelerate` and `lightning` here imports the library of its name, and
nothing else in the package imports them.
"""
