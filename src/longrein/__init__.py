"""Reinforcement learning for simulators that own their loop."""
