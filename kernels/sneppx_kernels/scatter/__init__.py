"""Scatters and gathers whose sums repeat bit for bit on a GPU."""
