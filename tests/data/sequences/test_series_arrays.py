"""What is fitted on a set of series, against values worked out by hand."""

import numpy as np

from trainalgo.data.sequences.series_arrays import Series, fit_channels, spacing


def stamped(*times):
    return Series(np.zeros((len(times), 1)), np.array(times, float))


def test_channels_are_fitted_on_their_known_values():
    first, second = [[1, 7, np.nan], [np.nan, 7, np.nan]], [[5, 7, np.nan]]
    assert fit_channels([Series(np.array(first)), Series(np.array(second))]) == {
        "channels": 3,
        "mean": (3, 7, 0),
        "scale": (2, 1, 1),
        "ranges": ((1, 5), (7, 7), (0, 0)),
    }


def test_spacing_counts_only_the_gaps_within_a_series():
    assert spacing([stamped(0, 2, 4), stamped(100, 102)]) == (2, True)
    assert spacing([stamped(0, 2, 4), stamped(100, 109)]) == (2, False)
    assert spacing([stamped(0), stamped(5)]) == (None, True)
    assert spacing([Series(np.zeros((3, 1)))]) == (None, True)
