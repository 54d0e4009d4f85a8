"""`sx.accelerate` on ten models that know nothing of this library, beside stock JAX and PyTorch."""
