"""What the optimizers of whole matrices compute: products, orthogonalisation and transforms."""
