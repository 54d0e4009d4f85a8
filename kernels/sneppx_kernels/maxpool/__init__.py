"""The maximum of each window of a channel-last image, and the tap that holds it."""
