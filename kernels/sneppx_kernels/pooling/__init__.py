"""The maximum or the sum of each window of a channel-last image. Upsampling is the transpose of such a sum."""
