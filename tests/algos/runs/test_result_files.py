import pandas as pd
import pytest

from trainalgo.algos.runs.result_files import replacing, write_results
from trainalgo.data import DataError

RESULTS = pd.DataFrame({"loan_id": [1, 2], "probability_of_default": [0.25, 0.5]})


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_only_an_untouched_output_is_replaced(tmp_path, name):
    path, separator = tmp_path / name, "," if name == "out.csv" else "\t"
    write_results(path, RESULTS[:1])
    write_results(path, RESULTS)
    pd.testing.assert_frame_equal(pd.read_csv(path, sep=separator), RESULTS)
    edits = RESULTS.assign(reviewer_id=7), RESULTS.replace(0.5, 0.75), RESULTS[::-1]
    for edited in edits:
        edited.to_csv(path, sep=separator, index=False)
        before = path.read_bytes()
        with pytest.raises(DataError, match="not an earlier output"):
            write_results(path, RESULTS)
        assert path.read_bytes() == before
    assert sorted(file.name for file in tmp_path.iterdir()) == [f".{name}.sha256", name]


@pytest.mark.parametrize("name", ["mine.csv", "model.jax", "rates.png"])
def test_a_file_of_the_users_is_kept_whatever_it_looks_like(tmp_path, name):
    RESULTS.to_csv(tmp_path / name, index=False)
    with pytest.raises(DataError, match="so it is kept"), replacing(tmp_path / name) as partial:
        partial.write_text("new")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / name), RESULTS)


def test_large_values_keep_their_digits(tmp_path):
    write_results(tmp_path / "out.csv", pd.DataFrame({"prediction": [1_700_000_001.25]}))
    assert (tmp_path / "out.csv").read_text().split() == ["prediction", "1700000001.25"]
