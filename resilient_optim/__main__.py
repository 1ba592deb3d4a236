"""`python -m resilient_optim` is `roptim`."""

from .cli import main

main(prog_name="roptim")
