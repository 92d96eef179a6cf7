"""Clips for slot models. They have no labels and are split by clip, so `assemble` is not used.

`reader.py` builds the `Dataset`, from `generated/` or from files. For files, `discovery.py` finds
the clips, `formats/` reads them as the frames of `clip.py`, `resizing.py` and `flow.py` bring those
onto one canvas, `decoded_clips.py` keeps them in the cache, and `rows.py` holds clips out and cuts
them into rows.
"""
