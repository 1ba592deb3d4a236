"""The fused CPU backend: one generated Numba kernel per rule and combination of codecs."""
