"""Events in; steps and finished episodes out. No I/O."""
