"""Write the formats of stock PyTorch and of Transformers."""
