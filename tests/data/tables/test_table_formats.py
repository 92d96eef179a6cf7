import bz2
import datetime
import decimal
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainalgo.data import DataError, ReadOptions, TablePreprocessing, load_dataset, load_pool
from trainalgo.data.tables.formats.arrow import from_arrow
from trainalgo.data.tables.formats.detect import parse_table

ROWS = range(24)
FRAME = pd.DataFrame(
    {
        "dose": [None if i % 7 == 3 else 1.125 + i / 4 for i in ROWS],  # could be thousands
        "city": [["Köln", "San José", None][i % 3] for i in ROWS],
        "day": pd.date_range("2024-01-01", periods=len(ROWS), freq="5D"),
        "paid": [i % 5 > 1 for i in ROWS],
        "grade": pd.array([None if i == 9 else i % 2 + 1 for i in ROWS], "Int64"),
    }
)
LINES = FRAME.to_json(orient="records", lines=True, date_format="iso")
ARFF = """% Written by hand
@RELATION t
@attribute dose REAL
@attribute 'city' {Köln, 'San José'}
@attribute day date "dd/MM/yyyy"
@attribute paid{True,False}  % a remark
@attribute grade {1,2}
@data
""" + FRAME.to_csv(index=False, header=False, na_rep="?", date_format="%d/%m/%Y").replace(
    "San José", "'San José'"
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="t"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def written(method, frame=FRAME, **arguments):
    getattr(frame, method)(buffer := io.BytesIO(), **arguments)
    return buffer.getvalue()


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner", content)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def ods(rows):
    namespace = "urn:oasis:names:tc:opendocument:xmlns"
    prefixes = " ".join(f'xmlns:{n}="{namespace}:{n}:1.0"' for n in ("office", "table", "text"))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {prefixes}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return buffer.getvalue()


def parsed(content, name="t", known=(), keep_ragged=False, **options):
    notes = []
    path = saved(content, name)
    table = parse_table(path, ReadOptions(**options), known, notes, keep_ragged=keep_ragged)
    return table, " ".join(notes)


def read(*arguments, **options):
    table, notes = parsed(*arguments, **options)
    return table.frame, notes


def assert_same(one, other):
    assert one.description == other.description
    for name, split in one.splits.items():
        for key, array in split.items():
            np.testing.assert_array_equal(array, other[name][key])


@pytest.fixture(scope="module")
def from_csv(tmp_path_factory):
    FRAME.to_csv(path := tmp_path_factory.mktemp("csv") / "t.csv", index=False)
    data = load_dataset(path)
    assert data.classes == ("1", "2") and data.description["numeric"] == ["dose", "day"]
    return data


FORMS = {
    "t.parquet": lambda: written("to_parquet"),
    "t.feather": lambda: written("to_feather"),
    "t.xlsx": lambda: written("to_excel", index=False),
    "margins.xlsx": lambda: written("to_excel", index=False, startrow=3, startcol=2),
    "t.jsonl": lambda: LINES,
    "utf16.jsonl": lambda: LINES.replace("\n", "\r\n").encode("utf-16"),
    "by_hand.jsonl": lambda: "// a remark\n" + LINES.replace("}", ",}"),
    "records.json": lambda: FRAME.to_json(orient="records", date_format="iso", indent=1),
    "columns.json": lambda: FRAME.to_json(date_format="iso"),
    "index.json": lambda: FRAME.to_json(orient="index", date_format="iso"),
    "split.json": lambda: FRAME.to_json(orient="split", date_format="iso"),
    "table.json": lambda: FRAME.to_json(orient="table", index=False),
    "t.arff": lambda: ARFF,
    "t.arff.gz": lambda: gzip.compress(ARFF.encode()),
    "t.jsonl.bz2": lambda: bz2.compress(LINES.encode()),
    "t.jsonl.zst": lambda: pa.compress(LINES.encode(), "zstd", asbytes=True),
    "t.parquet.xz": lambda: lzma.compress(written("to_parquet")),
    "workbook.zip": lambda: zipped(written("to_excel", index=False)),
    "json.txt": lambda: LINES,
    "text.xls": lambda: FRAME.to_csv(sep="\t", index=False),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_features_of_the_csv_file(from_csv, name):
    assert_same(from_csv, load_dataset(saved(FORMS[name](), name)))


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.astype(object).set_axis([0] * len(FRAME)),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype({"city": "category", "paid": "boolean", "grade": "category"}),
        FRAME.assign(
            dose=[None if np.isnan(x) else decimal.Decimal(x) for x in FRAME["dose"]],
            day=FRAME["day"].dt.tz_localize("Asia/Tokyo"),
        ),
        FRAME.assign(day=FRAME["day"].dt.date).set_index("dose"),
    ],
)
def test_frames_of_any_types_give_them_too(from_csv, frame):
    before = frame.copy()
    assert_same(from_csv, load_dataset(frame))
    pd.testing.assert_frame_equal(frame, before)
    transform = from_csv.preprocessing.transform
    np.testing.assert_array_equal(transform(frame), transform(FRAME))


def test_frames_as_test_and_unlabelled_rows():
    path = saved(FRAME.to_csv(index=False), "t.csv")
    later = FRAME.assign(day=FRAME["day"] + pd.Timedelta(days=200), dose=FRAME["dose"] + 0.1)
    other = saved(later.to_csv(index=False), "later.csv")
    from_files = load_pool(path, other, unlabelled=path)
    assert_same(from_files, load_pool(path, later, unlabelled=FRAME))
    assert_same(from_files, load_pool(FRAME, other, unlabelled=path))
    with pytest.raises(DataError, match=r"test_data: The table lacks 1 column.*'city'"):
        load_dataset(FRAME, FRAME.drop(columns="city"))
    with pytest.raises(DataError, match="data: it has no rows"):
        load_dataset(FRAME[:0])


def test_nested_columns_durations_and_declared_categories():
    frame = pd.DataFrame(
        {
            "user": [{"age": i % 9, "home": {"city": "ab"[i % 2]}} if i else None for i in ROWS],
            "vector": [[i / 8, -i / 8] for i in ROWS],
            "tags": [["x", "y"][: i % 3] for i in ROWS],
            "wait": [datetime.timedelta(minutes=i % 3) for i in ROWS],
            "zone": pd.Categorical([i % 3 for i in ROWS]),
            "y": pd.Categorical([0.5, 1.5, 2.5, 0.5] * 6),
        }
    )
    other = frame.assign(vector=[[i / 8, -i / 9] for i in range(1, 25)])
    data = load_dataset(frame, other)
    assert data.description["numeric"] == ["user.age", "vector.0", "vector.1", "wait"]
    assert data.description["categorical"] == ["user.home.city", "tags", "zone"]
    assert data.classes == ("0.5", "1.5", "2.5") and data.preprocessing.columns[5].centre == 60
    np.testing.assert_array_equal(data.preprocessing.transform(other), data["test"]["features"])
    fitted = TablePreprocessing.fit(frame.set_axis([0] * len(frame)), "y")
    assert fitted.column_slices == data.preprocessing.column_slices
    assert fitted.transform(frame)[:, fitted.column_slices["tags"]].sum() == len(frame)
    path = saved(written("to_parquet", frame))
    assert_same(data, load_dataset(path, other))
    assert "zone" in load_dataset(frame, options=ReadOptions(numeric="zone")).description["numeric"]


def test_sheets_are_chosen_and_named():
    table = [["Sales in 2024"], [], [None, "x", "y"], *([None, i, i / 8] for i in range(9))]
    book = workbook(Cover=[["Made by", "me"], ["On", "Monday"]], Data=table, Other=[[1, 2]] * 3)
    frame, notes = read(book, known=["y"])
    assert "sheet 'Data'; --sheet picks another of 'Cover', 'Other'" in notes
    assert "Sales in 2024" in notes and frame.index[0] == 4
    assert frame["y"].tolist() == [i / 8 for i in range(9)]
    assert "sheet 'Data'" in read(book)[1]
    assert read(book, sheet="other")[0].shape == read(book, sheet=3)[0].shape == (3, 2)
    with pytest.raises(DataError, match=r"--sheet 'Dta' is not a sheet. Did you mean 'Data'"):
        read(book, sheet="Dta")
    assert "--sheet has no effect" in read("a,b\n1,2\n", sheet="Data")[1]


def test_typed_numbers_are_not_read_by_the_decimal_comma_of_text_beside_them():
    rows = [["x", "y"], *([["4,5", 1.125, "7,25"][i % 3], "ab"[i % 2]] for i in ROWS)]
    assert load_dataset(saved(workbook(S=rows))).preprocessing.columns[0].centre == 4.5


def test_open_document_sheets():
    pytest.importorskip("python_calamine")
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'.format
    rows = "".join(f"<table:table-row>{cell(i / 8)}{cell(1)}</table:table-row>" for i in range(3))
    assert read(ods(rows))[0][0].tolist() == [0, 0.125, 0.25]


def test_a_missing_extra_is_named(monkeypatch):
    book = workbook(S=[[1, 2]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(DataError, match="extra 'excel'"):
        read(book)


def test_arff_with_stray_commas_sparse_rows_and_a_class_called_na():
    header = "@relation r\n@attribute x numeric\n@attribute s string\n@attribute y {EU,NA}\n@data\n"
    rows = "1.5,'a, \\'b\\' 5%',EU,\n2.5,,\tc,\tNA\t\n{0 3.5, 1 'd,e'}\n{2 NA}, {1}\n?,f,SA\n"
    frame, notes = read(header + rows)
    np.testing.assert_array_equal(frame["x"], [1.5, 2.5, 3.5, 0, np.nan])
    assert frame["s"].tolist() == ["a, 'b' 5%", "c", "d,e", "", "f"]
    assert frame["y"].tolist() == ["EU", "NA", "EU", "NA", "SA"]
    assert re.search("comma on lines 6, 7.*'SA'.*line 10", notes)
    with pytest.raises(DataError, match="weights the rows on line 9"):
        read(header + rows.replace("{1}", "{2}"))
    assert load_dataset(saved(header + rows * 4)).classes == ("EU", "NA", "SA")


def test_json_keys_in_another_case_are_one_column():
    frame, notes = read('{"Age": 1, "y": "a"}\n{"age": 2}\n{"age": 3, "y": "\\ud83d"}\n')
    assert frame.to_dict("list") == {"age": ["1", "2", "3"], "y": ["a", "", "?"]}
    assert "'Age', 'age'" in notes


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a,b\n1,x\n2,y,z\n3,x\n4,y\n", 3),
        ('{"a":1,"b":"x"}\n{"a":2,"b\n{"a":3,"b":"x"}\n{"a":4,"b":"y"}\n', 2),
        ("@attribute a real\n@attribute b {x,y}\n@data\n1,x\n2\n3,x\n4,y\n", 5),
    ],
)
def test_a_ragged_row_is_skipped_by_line_or_kept_in_its_place(content, line):
    frame, notes = read(content)
    assert frame["a"].tolist() == ["1", "3", "4"] and f"on line {line}" in notes
    (frame, ragged, *_), notes = parsed(content, keep_ragged=True)
    assert ragged == [line] and f"on line {line}" in notes
    assert frame.to_dict("list") == {"a": ["1", "", "3", "4"], "b": ["x", "", "x", "y"]}


def test_the_unreadable_row_is_the_right_one_among_records_on_one_line():
    table, _ = parsed('{"a":1,"b":"x"} null {"a":3,"b":"y"}', keep_ragged=True)
    assert table.readable.tolist() == [True, False, True]


def test_an_arrow_table_in_memory_is_read_as_its_file_is():
    frame = from_arrow(pa.Table.from_pandas(FRAME), [], [])
    pd.testing.assert_frame_equal(frame, read(written("to_parquet"))[0])


def test_rows_to_predict_for_may_have_one_cell_or_one_column():
    (frame, ragged, *_), _ = parsed("id,a,b,c\nk1,1,2,3\nk2,,,\nk3,4,5,6\n", keep_ragged=True)
    assert frame["id"].tolist() == ["k1", "k2", "k3"] and ragged == []
    assert read("x\n1\n2\n", known=["x"], keep_ragged=True)[0]["x"].tolist() == ["1", "2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.parquet", written("to_parquet")[:-20], "truncated or damaged"),
        ("t.feather", written("to_feather")[:-20], "truncated or damaged"),
        ("t.xls", b"\xd0\xcf\x11\xe0" + bytes(600), "damaged|extra 'excel'"),
        ("t.xlsx", "a,b\n1,2\n", "rename it"),
        ("t.csv", "<!DOCTYPE html><html>", "web page"),
        ("t.pkl", "", "pickle"),
        ("t.json", '[{"a": 1},\n{"a": }]', "not valid JSON.*line 2"),
        ("t.json", "[1, 2]", "no records"),
        ("t.json", "[]", "no records"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "several tables"),
        ("t.jsonl", '{"a": 1, "a": 2}\n' * 2, "'a' two values"),
        ("t.arff", "@relation r\n@attribute bag relational\n@data\n", "train-sequence"),
        ("t.arff", "@relation r\n@attribute x real\n", "no @data"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(name, content, message):
    with pytest.raises(DataError, match=message):
        read(content, name)


def repeated_in_parquet(text, rows):
    column = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])
    pq.write_table(pa.table({"x": column}), buffer := io.BytesIO(), store_schema=False)
    return buffer.getvalue()


def padded_workbook():
    buffer = io.BytesIO(workbook(S=[[1, 2]]))
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", bytes(20 << 20))
    return buffer.getvalue()


TOO_LARGE = {
    "columns": (lambda: "a," * 100_001, "limit is 100,000"),
    "separators": (lambda: "," * 2_000_000 + "a", "limit is 100,000"),
    "keys": (lambda: json.dumps([dict.fromkeys(range(100_001))]), "limit is 100,000"),
    "sparse keys": (lambda: json.dumps([{i: 0} for i in range(20_000)]), "400,000,000 cells"),
    "cell": (lambda: "a,b\n1,2\n3," + "x" * 1_000_001, "line 3 .* 1,000,000 characters"),
    "typed cell": (lambda: repeated_in_parquet("x" * 1_000_001, 1), "1,000,000 characters"),
    "gzip bomb": (lambda: gzip.compress(bytes(20 << 20)), "bomb"),
    "zip bomb": (lambda: zipped(bytes(20 << 20)), "bomb"),
    "xlsx bomb": (padded_workbook, "bomb"),
    "parquet bomb": (lambda: repeated_in_parquet("x" * 100_000, 100_000), "read into memory"),
    "ods bomb": (
        lambda: ods(
            '<table:table-row table:number-rows-repeated="1000000"><table:table-cell '
            'table:number-columns-repeated="16000" office:value="1"/></table:table-row>'
        ),
        "16,000,000,000 cells",
    ),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_limits(case, monkeypatch):
    monkeypatch.setattr("trainalgo.data.files.reading.FREE_BYTES", 1 << 20)
    make, message = TOO_LARGE[case]
    with pytest.raises(DataError, match=message):
        read(make())


def test_a_long_cell_and_a_stray_cell_far_out_are_read():
    assert len(read("a,b\n1,2\n3," + "x" * 200_000)[0]["b"].iloc[1]) == 200_000
    book = openpyxl.load_workbook(io.BytesIO(workbook(S=[["a", "b"], [1, 2], [3, 4]])))
    book.active["XFD20000"] = "stray"
    book.save("t.xlsx")
    frame = parse_table(Path("t.xlsx"), ReadOptions(), [], notes := []).frame
    assert frame.shape == (2, 2) and "line 20000" in notes[-1]
