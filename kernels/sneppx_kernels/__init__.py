"""Hot paths of sneppx-jax: one folder per kernel, and the runtime that they share."""
