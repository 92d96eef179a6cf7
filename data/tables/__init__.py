"""Tables: one file or DataFrame (`reader.py`), or a folder of Parquet shards (`shards/`).

`formats/` turns a file into a DataFrame, and `sources.py` matches a later table to the first.
`column_reader.py` is the part of the reader that sequences share: labels (`target_column.py`)
and holding out by group (`units.py`) or time (`times.py`). Only tables have several targets
(`targets.py`), `label_lists.py` and `row_weights.py`. `preprocessing.py` is fitted with `columns/`,
applied by `encoding.py` to a DataFrame or to `records.py`, and gives the table of `features.py`.
`copies.py` and `leaks.py` keep scores honest, and `notes.py` tells the user what was understood.
"""
