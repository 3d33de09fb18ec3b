"""Check calls, track agents' lives and memory, and choose actions. Never imports JAX."""
