"""A folder of Parquet shards, read as one table would be but never held whole.

`reader.py` is the `Reader`. `files.py` finds the shards and reads their rows in batches, and
`encoded_rows.py` keeps features and digests in the cache.
"""
