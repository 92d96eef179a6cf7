"""Video sets that are made from a seed: `sprites.py` and `tetrominoes.py`.

Each has `generate` and `DEFAULT_CLIPS`. `splits.py` lists them, and sizes and seeds their splits.
"""
