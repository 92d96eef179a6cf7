"""Figures of a model's results on a split: `confusion`, `embeddings` and `slots`, one to a file.

Each takes an algorithm or a loaded run. `splits` finds the rows to show and names their classes.
The figures themselves are made by `display/`, which loads Matplotlib on first use.
"""
