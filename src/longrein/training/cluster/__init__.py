"""Trials and workers on a Ray cluster, with the run's folder and its one address on the driver."""
