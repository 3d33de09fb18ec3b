"""The run's page: live on the trainer's port, or as one self-contained file."""
