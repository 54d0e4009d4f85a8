"""Every feature through every interface, on sizes that nothing was tuned to, with the gaps ranked."""
