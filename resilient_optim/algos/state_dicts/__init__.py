"""Write our optimizers' `state_dict()`, and parse anyone's, from memory or from a file."""
