"""What other libraries' optimizers keep, and how. No library is imported to say so."""
