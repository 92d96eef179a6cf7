"""Folders of image files, with a sub-folder for each class.

`reader.py` is the `Reader`. `discovery.py` finds the image files, with their splits and classes,
and `decoding.py` checks them and keeps their pixels in the cache. `preprocessing.py` has the size
and channels that a run was trained on; importing it does not import Pillow.
"""
