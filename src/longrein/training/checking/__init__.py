"""Find the mistakes that let a run go on and learn nothing, during training or before it."""
