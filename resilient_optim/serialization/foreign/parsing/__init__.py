"""Read other tools' files as plain data with lazy tensors, running none of their code."""
