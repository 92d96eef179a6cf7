"""What `peers.py` is made of, beside its contenders."""
