"""Trials, evaluation, populations, checkpoints, and the trainer that runs them."""
