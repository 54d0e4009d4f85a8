"""The nearest key to each query, without storing the distances."""
