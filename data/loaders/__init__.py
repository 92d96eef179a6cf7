"""Other libraries' data sets as splits: PyTorch, Hugging Face, Grain, tf.data, or a function.

`libraries.py` recognises each and opens a pass over it, seeded by `global_random.py`. `batches.py`
turns what it yields into arrays under the usual keys. A source whose examples can be read by number
becomes arrays (`indexed.py`), and any other a `StreamSplit` (`streams.py`). `unlabelled.py` sets
apart the rows that Hugging Face marks as unlabelled, and `whole.py` passes batches on untouched.
"""
