"""Products in which every multiplication is rounded, as on the photonic NPU."""
