"""What the tests of the readers share."""

from trainalgo.data.loading import read_new_rows


def read_new(data, fitted, options, notes):
    """The one piece that anything but a folder of shards is read in."""
    (rows,) = read_new_rows(data, fitted, options, (), notes)
    return rows
