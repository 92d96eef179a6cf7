"""Pre-training, then every use of the labels, beside three baselines."""

RECORD = "comparison.json"  # it marks a comparison's folder
