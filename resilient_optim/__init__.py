"""Fast, low-memory PyTorch optimizers whose state follows the model by name."""
