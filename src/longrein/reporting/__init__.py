"""Reducing metrics, log sinks and the recorder."""
