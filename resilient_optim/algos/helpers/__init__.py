"""Code that some of the optimizers share."""
