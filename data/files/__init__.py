"""Files and folders, whatever kind of data they hold.

`reading.py` finds a file and gives its bytes or text. `folders.py` walks a folder, and knows the
names of splits. `cache.py` keeps decoded data for memory-mapping. The others are formats that
several kinds of data share: `pictures.py` with `levels.py`, `idx.py`, and `tfrecords.py`.
"""
