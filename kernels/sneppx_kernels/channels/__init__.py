"""Sums over the pixels of each channel, and the affine map that is their transpose: the parts of batch norm."""
