"""Consecutive groups of rows, each multiplied by its own matrix."""
