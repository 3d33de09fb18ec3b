"""Start a run's parts, for training, serving, evaluating or checking, and open its port."""
