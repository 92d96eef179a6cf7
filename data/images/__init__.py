"""Folders of image files, with a sub-folder for each class.

`reader.py` is the `Reader`. `layout.py` tells which sub-folders are splits and which are classes,
`discovery.py` finds the image files and checks their headers, and `decoding.py` keeps their pixels
in the cache. `preprocessing.py` has the size and channels that a run was trained on; importing it
does not import Pillow.
"""
