"""The settings that are also options of a command. Other parts give them their public names.

Nothing here imports JAX, so a command can print its help or refuse a mistyped option at once.
"""
