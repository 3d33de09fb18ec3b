"""The simulator's side. Never imports JAX."""
