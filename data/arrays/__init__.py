"""Formats whose examples are finished arrays, so that a run on them needs no preprocessing.

`reader.py` has `ArrayReader`, which labels, checks and scales whatever arrays a format's `read`
returns. `npy.py` reads folders of `.npy` files, and `idx_images.py` IDX files and the digits. For a
new format, subclass `ArrayReader` in a file beside them, and list it in `loading.FILE_READERS`.
"""
