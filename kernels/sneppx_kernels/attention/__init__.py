"""Softmax attention in memory linear in the length."""
