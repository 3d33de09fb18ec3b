"""A way in from RLlib: its client, its ExternalEnv classes and its step logs."""
