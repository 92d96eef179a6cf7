"""`pretrain_and_compare`: pre-training, then every use of the labels, beside three baselines."""
