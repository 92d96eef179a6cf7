"""Time series, recordings, texts, images read by pixel, and generated tasks.

Each kind has a reader: `series.py`, `audio.py`, `text.py`, `pixels.py` and `generated.py`. All
extend `reader.py`, which pads; the first three through `labelled_files.py`. `discovery.py` tells
the kind of a path and the splits of a folder. `preprocessing.py` is what a run saves, and has an
encoder for each kind. Series come from `series_archives.py` or from `series_tables.py`, guided by
`series_layouts.py`, and are scaled by `series_arrays.py`. Texts use `text_columns.py`,
`tokenizing.py` and `byte_pairs.py`. The generated tasks are `listops.py` and `parity.py`.
"""
