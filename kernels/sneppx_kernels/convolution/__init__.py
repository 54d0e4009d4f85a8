"""Convolution of channel-last images and sequences, and its two transposes."""
