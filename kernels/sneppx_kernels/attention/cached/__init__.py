"""Causal attention of a few new tokens over a float or INT8 cache, which is read in place."""
