"""One decoder for each video format. Each gives `clip.Clip`s, whose frames are decoded on demand.

`containers.py` reads MP4 and the like, `images.py` folders of frames and animations, `npz.py` NumPy
arrays, and `records.py` TFRecords. Frames keep their own size here; resizing comes later.
"""
