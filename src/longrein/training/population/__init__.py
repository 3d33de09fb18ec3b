"""Many trials in one run."""
