"""Parsers that turn a table file into a DataFrame of text, numbers or declared categories.

`detect.parse_table` tells the format and calls its parser: `delimited`, `json_records`, `arff`,
`workbooks` or `arrow`. Each takes a `rows.ParseRequest` and returns a `rows.Table`.
Untyped cells go through `rows`, which accounts for ragged rows and asks `header` which rows are
names, titles or totals. Typed values go through `frames`, which flattens nested columns.
`limits` bounds the memory that a file may take. What the cells mean is left to `columns/`.
"""
