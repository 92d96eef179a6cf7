"""Pre-training, then every use of the labels, beside three baselines."""
