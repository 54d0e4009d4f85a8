"""Two-dimensional convolution of channel-last images, and its two transposes."""
