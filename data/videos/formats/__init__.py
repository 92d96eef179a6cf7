"""One decoder for each video format. Each gives `clip.Clip`s, whose frames are decoded on demand.

`containers` reads MP4 and the like, `images` folders of frames and animations, and `npz` NumPy
arrays. `movi` and `multi_object` read the records of two families of published TFRecord data sets.
Frames keep their own size here; resizing and caching come later.
"""
