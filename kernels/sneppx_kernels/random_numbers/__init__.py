"""The numbers that `jax.random` draws from a key. On a CPU, JAX takes a pass over memory for each round of its hash."""
