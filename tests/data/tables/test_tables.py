import bz2
import gzip
import lzma
import re
import zipfile

import numpy as np
import pytest

from trainalgo.data import DataError, ReadOptions, load_dataset

CITIES = ["München", "Paris", "São Paulo"]
ROWS = [
    [f"{20 + i * 7 % 31}", f"{i * 173.25 - 900:.2f}", CITIES[i % 3], ["no", "yes"][i % 2]]
    for i in range(40)
]
HEADER = "age,balance,city,churn\n"
BODY = "".join(",".join(row) + "\n" for row in ROWS)
CLEAN = HEADER + BODY
NEW_BODY = re.sub(r"(?m)^\d+", r"\g<0>.5", BODY)  # other ages, since copies are not scored
NEW = HEADER + NEW_BODY


@pytest.fixture
def load(tmp_path):
    def load(content, test=None, target=None, name="t.csv", **options):
        paths = []
        for file, text in (name, content), ("test.csv", test):
            paths.append(None if text is None else tmp_path / file)
            if text is not None:
                paths[-1].write_bytes(text.encode() if isinstance(text, str) else text)
        return load_dataset(*paths, target, options=ReadOptions(**options))

    return load


def assert_same(one, other):
    assert one.classes == other.classes
    for name, split in one.splits.items():
        for key, array in split.items():
            np.testing.assert_array_equal(array, other[name][key])


def said(data, pattern):
    return any(re.search(pattern, note) for note in data.notes)


def inserted(text, line):
    lines = CLEAN.splitlines(keepends=True)
    return "".join([*lines[: line - 1], text, *lines[line - 1 :]])


def test_clean_table(load):
    data = load(CLEAN)
    assert data.description == {
        "rows": 40,
        "classes": ["no", "yes"],
        "numeric": ["age", "balance"],
        "categorical": ["city"],
        "ignored": [],
    }
    assert [data.rows(name) for name in data] == [30, 4, 6]
    assert said(data, "last column, 'churn'")
    test = load(CLEAN, test=NEW)["test"]
    assert (test["features"].dtype, test["target"].dtype) == (np.float32, np.int32)
    assert test["target"].tolist() == [0, 1] * 20
    assert test["features"][:, 2:].argmax(1).tolist() == [i % 3 for i in range(40)]


SAVED_AS = {
    "semicolons": (CLEAN.replace(",", ";"), None),
    "tabs": (CLEAN.replace(",", "\t"), None),
    "pipes": (CLEAN.replace(",", "|"), None),
    "spaces": (CLEAN.replace("São Paulo", '"São Paulo"').replace(",", "  "), None),
    "padded": (CLEAN.replace(",", " , "), None),
    "quoted and padded": (re.sub(r"([^,\n]+)", r'"\1" ', CLEAN), None),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), "decimal comma: 'balance'"),
    "thousands": (re.sub(r"(\d)(\d{3}\.\d\d)", r'"\1,\2"', CLEAN), None),
    "crlf": (CLEAN.replace("\n", "\r\n"), None),
    "cr": (CLEAN.replace("\n", "\r"), None),
    "bom": (CLEAN.encode("utf-8-sig"), None),
    "utf-16": (CLEAN.encode("utf-16"), None),
    "cp1252": (CLEAN.encode("cp1252"), "windows-1252"),
    "gzip": (gzip.compress(CLEAN.encode()), None),
    "bzip2": (bz2.compress(CLEAN.encode()), None),
    "xz": (lzma.compress(CLEAN.encode()), None),
    "no header": (BODY, "No header"),
    "numbered header": ("0,1,2,3\n" + BODY, None),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";"), "line 1 above"),
    "title": ("Customers,,,\n,,,\n" + CLEAN, "line 1 above the table, starting 'Customers'"),
    "group names": ("Person,Money,Person,Person\n" + CLEAN, "line 1 above"),
    "units": (inserted("years,EUR,,\n", 2), "line 2, which looks like units"),
    "dashes": (inserted("-,-,-,-\n", 2), "line 2, which looks like units"),
    "empty rows": (inserted("\n  \n,,,\n", 9), None),
    "trailing separators": (CLEAN.replace("\n", ",\n"), None),
    "trailing separators below": (HEADER + BODY.replace("\n", ",\n"), None),
    "second part": (inserted("Part two,,,\n" + HEADER, 9), "repeated header on line 10"),
    "ragged": (inserted("1,2,Paris,no,5\n1,2\n", 9), "2 rows without .* lines 9, 10"),
    "unlabelled": (inserted("1,2,Paris,?\n", 9), r"no usable target: '\?' on line 9"),
    "total": (CLEAN + "Total,5,,20\n", "line 42, a summary"),
    "label case": (CLEAN.replace("yes", " YES", 1), "'YES' as 'yes'"),
    "category case": (CLEAN.replace("Paris", "PARIS", 5), "PARIS = Paris"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_forms_match_the_clean_file(load, form):
    content, note = SAVED_AS[form]
    data = load(content)
    assert_same(load(CLEAN), data)
    assert note is None or said(data, note), data.notes


def test_zip_of_one_table(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert_same(load(CLEAN), load_dataset(tmp_path / "t.zip"))


def test_test_file_with_its_own_quirks(load):
    reference = load(CLEAN, test=NEW)
    data = load(BODY.replace(",", ", "), test="|a remark\n" + NEW_BODY.replace("\n", ".\n"))
    assert_same(reference, data)
    assert said(data, "test.csv: Skipped line 1") and said(data, r"'yes\.' as 'yes'")
    assert_same(reference, load(CLEAN, test=NEW_BODY))
    backwards = "".join(",".join(line.split(",")[::-1]) + "\n" for line in NEW.splitlines())
    assert_same(reference, load(CLEAN, test=backwards.upper()))
    assert load(CLEAN, test=HEADER + "30,1.5,Paris,yes\n").rows("test") == 1


def test_tab_separated_text_with_bare_quotes(load):
    data = load(CLEAN.replace(",", "\t").replace("Paris", '"Paris'))
    assert data.description["rows"] == 40


def test_all_text_tables(load):
    rows = "".join(f"{'xy'[i % 2]},{'uvw'[i % 3]},{'+-'[i % 5 > 1]}\n" for i in range(30))
    assert load(rows).description["rows"] == load("a,b,c\n" + rows).description["rows"] == 30
    assert load(rows).classes == ("+", "-")


def test_regression_keeps_units(load):
    data = load(CLEAN, test=NEW, target="Balance")
    assert data.classes is None and data["test"]["target"].dtype == np.float32
    assert data["test"]["target"].tolist() == [i * 173.25 - 900 for i in range(40)]


def test_numbered_classes_keep_order_and_spelling(load):
    text = CLEAN.replace(",no", ",10").replace(",yes", ",9")
    data = load(text, test=NEW.replace(",no", ",10.0").replace(",yes", ",9"))
    assert data.classes == ("9", "10")
    assert data["test"]["target"].tolist() == [1, 0] * 20
    assert load(text, task="regression").classes is None


def test_preprocessing_never_sees_held_out_rows(load):
    text = "x,y\n" + "".join(f"{i}.5,{i}\n" for i in range(40))
    data = load(text)
    held_out = {*data["validation"]["target"], *data["test"]["target"]}
    changed = "x,y\n" + "".join(f"{9e9 if i in held_out else i + 0.5},{i}\n" for i in range(40))
    assert load(changed).preprocessing == data.preprocessing


def test_options_settle_ambiguities(load):
    amounts = "x,y\n" + "".join(f'{i % 3},"{i + 1},250"\n' for i in range(30))
    with pytest.raises(DataError, match=r"'1,250' on line 2.*--decimal"):
        load(amounts)
    new = 'x,y\n0.5,"1,250"\n'
    assert load(amounts, new, decimal="comma")["test"]["target"][0] == 1.25
    assert load(amounts, new, decimal="point")["test"]["target"][0] == 1250

    years = "2019,2020,place,churn\n" + BODY
    assert load(years, target="churn").description["numeric"] == ["2019", "2020"]
    with pytest.raises(DataError, match=r"line 1 .*--header"):
        load(years)
    assert load(years, header="yes").description["rows"] == 40
    assert load(years, header="no").description["rows"] == 41

    russian = CLEAN.replace("München", "Тверь").replace("São", "Sao").encode("cp1251")
    assert "тверь" in load(russian, encoding="cp1251").preprocessing.columns[2].categories
    assert_same(load(CLEAN), load(CLEAN.replace(",", "~"), separator="~"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"content": ""}, "empty"),
        ({"content": HEADER}, "no row of data"),
        ({"content": "a\n1\n2\n"}, "--separator"),
        ({"content": bytes(range(256)) * 9}, "--encoding"),
        ({"content": CLEAN.encode("cp1252"), "encoding": "utf-8"}, "line 2 .*--encoding"),
        ({"content": gzip.compress(CLEAN.encode())[:-9]}, "truncated"),
        ({"content": inserted('1,2,"Paris,no\n', 9)}, "line 9 .*stray quote"),
        ({"content": CLEAN + "1,2,3,4,5\n" * 9}, "9 rows without the usual 4 cells, on lines 42"),
        ({"content": "age,city,churn\n" + BODY}, "header of 3 names"),
        ({"content": CLEAN.replace("yes", "no")}, "only 'no'"),
        ({"content": "x,y\n" + "".join(f"1,k{i}\n" for i in range(30))}, "like an identifier"),
        ({"content": "x,y\n" + "1,a\n1,b\n" * 9}, "No column is left"),
        ({"name": "t.parquet"}, "Parquet"),
        ({"target": "chrun"}, "Did you mean 'churn'.*'age', 'balance'"),
        ({"task": "regression"}, "needs numbers"),
        ({"ignore": ("ctiy",)}, "--ignore 'ctiy'.*Did you mean 'city'"),
        ({"ignore": ("churn",)}, "names the target"),
        ({"numeric": ("city",)}, "--numeric names 'city'"),
        ({"numeric": ("age",), "ignore": ("age",)}, "both --numeric and --ignore"),
        ({"test": CLEAN + "1,2,Paris,maybe\n"}, "test.csv.*'maybe' on line 42.*'no', 'yes'"),
        ({"test": CLEAN.replace("churn", "other")}, "no column 'churn'"),
        ({"test": CLEAN.replace("balance", "other")}, "lacks 1 column.*'balance'"),
        ({"test": "1,no\n2,no\n"}, "2 columns but the training file has 4"),
        ({"validation_share": 0.9}, "--validation-share .* --test-share"),
        ({"separator": ";;"}, "--separator"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"task": "classify"}, "--task"),
        ({"numeric_bins": -1}, "--numeric-bins"),
    ],
)
def test_bad_tables_name_the_cause(load, arguments, message):
    with pytest.raises(DataError, match=message):
        load(**{"content": CLEAN, **arguments})


def test_unpacked_size_is_limited(load, monkeypatch):
    monkeypatch.setattr("trainalgo.data.files.reading.MAX_BYTES", 500)
    with pytest.raises(DataError, match="more than the 500 bytes"):
        load(gzip.compress(CLEAN.encode()))


def test_rows_beyond_the_sample_keep_their_line_numbers(load, monkeypatch):
    monkeypatch.setattr("trainalgo.data.tables.formats.rows.BLOCK_CELLS", 400)
    data = load(HEADER + BODY * 30 + "1,2\n" + BODY)
    assert data.description["rows"] == 1240 and said(data, "line 1202")
