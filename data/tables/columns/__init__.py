"""Turns one column of a table into features: parses its cells, decides its kind and encodes it.

`kinds.fit_columns` decides from the training rows whether each column is numeric, dates, categories
or of no use, and fits one of the `encoders` to it. `cell_parsing.CellReader` parses cells, in
training and in prediction alike, and settles decimal marks and date orders. Its patterns are in
`quantities` and `dates`, which run on the Arrow string operations of `strings`. `ranges` checks new
rows against those of training.
"""
