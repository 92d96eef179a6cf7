"""One sheet of a workbook: .xlsx through openpyxl, and .xls and .ods through calamine.

Calamine reads .xlsx too, but allocates a sheet's whole rectangle, so one stray cell in the far
corner exhausts the memory. Openpyxl yields a row at a time.
"""

import importlib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from ...errors import DataError, listing, shorten, suggestion
from ...files import reading
from ...spelling import match_column, name_key
from . import header, limits
from .frames import cell_text, with_fractions_typed
from .header import TextRow
from .rows import ParseRequest, Table, note_empty, tabulate

MAX_ROWS = 1 << 20  # Excel's own limit
MAX_SHEET_CELLS = 50_000_000
ODS_PARTS = re.compile(
    rb"<table:(?:(table)|table-(row)|(?:covered-)?table-cell)(?=[\s/>])([^>]*)>", re.ASCII
)

FORMULA_TAG = re.compile(rb"<(?:\w+:)?f[\s>/]")
ZERO_PADDED = re.compile(r"00[-0\\]*")  # a number format
SHOWN_CURRENCY = re.compile(r"(?<![\[_*A-Za-z])[$€£¥]")  # [$ opens a locale, and _ pads

LibraryObject = Any  # a book, sheet or cell of openpyxl or calamine, which are optional
SparseRow = tuple[int, dict[int, str]]  # a row's number, and its filled cells by position


class Sheet(NamedTuple):
    visible: bool
    values: Callable[[], Iterable[Sequence[object]]]  # by row, from the first
    # The row, position and name of each formula that was saved without its value.
    unsaved: Callable[[], list[tuple[int, int, str]]] = list


def read_workbook(content: bytes, request: ParseRequest, notes: list[str]) -> Table:
    """The table on the sheet that --sheet names, or else on the likeliest sheet."""
    options, known_names, keep_ragged = request
    try:
        # Openpyxl warns of styles and extensions that it could not write back.
        with warnings.catch_warnings(action="ignore"):
            sheets = _open(content)
            name = _choose_sheet(sheets, options.sheet, request.known_keys)
            rows = list(_rows(sheets[name]))
            unsaved = sheets[name].unsaved()
    except (DataError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in calamine's Rust code is no Exception
        raise DataError(
            f"it is damaged, has a password or is no workbook ({shorten(str(error), 200)}). "
            "Save it again as .xlsx or CSV, with no password."
        ) from error
    others = [other for other in sheets if other != name]
    choice = f"; --sheet picks another of {listing(others)}" if others else ""
    notes.append(f"Read the sheet {name!r}{choice}.")

    # A column counts only if it shares a row with another, so a margin with a title does not.
    used = sorted({position for _, cells in rows if len(cells) > 1 for position in cells})
    if not rows and not unsaved:
        raise DataError(f"the sheet {name!r} is empty{choice}. Save the workbook with its table.")
    if not used and keep_ragged and len(known_names) == 1:
        used = sorted({position for _, cells in rows for position in cells})[:1]
    if not used:
        _refuse_unsaved([cell for _, _, cell in unsaved])
        raise DataError(f"the sheet {name!r} has no table of two or more columns{choice}.")
    limits.check_shape(len(rows), len(used), MAX_SHEET_CELLS)
    inside = set(used)
    records = (
        TextRow(
            line, [cells.get(at, "") for at in used] if inside >= set(cells) else [*cells.values()]
        )
        for line, cells in rows
    )
    table = tabulate(records, None, request, notes)
    frame, needed = table.frame, request.known_keys
    # A formula without a value matters only in a column and a row that are used.
    ignored = {match_column(name, map(str, frame.columns)) for name in options.ignore}
    positions = {
        at
        for at, column in zip(used, frame.columns, strict=False)
        if column not in ignored and (not keep_ragged or name_key(column) in needed)
    }
    filled = {line for line, _ in rows}
    skipped = filled.difference(frame.index)  # such as a row of totals
    _refuse_unsaved([cell for line, at, cell in unsaved if at in positions and line not in skipped])
    if keep_ragged:
        note_empty([n for n in range(frame.index[0], frame.index[-1]) if n not in filled], notes)
    for column in frame.columns:
        frame[column] = with_fractions_typed(frame[column])
    return table


def _refuse_unsaved(cells: list[str]) -> None:
    if cells:
        raise DataError(
            f"the formulas in {listing(cells, 4)} were saved without their values, as programs "
            "that write workbooks do. Open it in Excel or LibreOffice, recalculate, and save it."
        )


def _import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DataError(
            f"reading this workbook needs the extra 'excel'. Run pip install "
            f"{name.replace('_', '-')}, or save the sheet as CSV."
        ) from None


def _open(content: bytes) -> dict[str, Sheet]:
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        reading.check_unpacked(
            "it", sum(part.file_size for part in archive.infolist()), len(content)
        )
        if "content.xml" not in archive.namelist():
            return _open_xlsx(content, archive)
        _check_ods_extent(archive.read("content.xml"))
    calamine = _import_extra("python_calamine")
    book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    return {
        sheet.name: Sheet(
            sheet.visible == calamine.SheetVisibleEnum.Visible,
            partial(_calamine_values, book, sheet.name),
        )
        for sheet in book.sheets_metadata
        if sheet.typ == calamine.SheetTypeEnum.WorkSheet
    }


def _open_xlsx(content: bytes, archive: zipfile.ZipFile) -> dict[str, Sheet]:
    @cache
    def book(data_only: bool) -> LibraryObject:
        return _import_extra("openpyxl").load_workbook(
            io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False
        )

    def unsaved(name: str) -> list[tuple[int, int, str]]:
        xml = (archive.read(part) for part in archive.namelist() if "worksheets/" in part)
        if not any(map(FORMULA_TAG.search, xml)):
            return []
        rows = zip(_xlsx_cells(book(False)[name]), _xlsx_cells(book(True)[name]), strict=True)
        formulas = [
            (cell, result)
            for cells, results in rows
            for cell, result in zip(cells, results, strict=True)
            if cell.data_type == "f"
        ]
        # XlsxWriter saves 0 for every formula, and asks for them to be calculated on opening.
        zeros = all(result.value == 0 for _, result in formulas) and any(
            b'fullCalcOnLoad="1"' in archive.read(part)
            for part in archive.namelist()
            if part.endswith("workbook.xml")
        )
        return [
            (cell.row, cell.column - 1, cell.coordinate)
            for cell, result in formulas
            if zeros or (result.value is None and result.data_type == "n")
        ]

    return {
        sheet.title: Sheet(
            sheet.sheet_state == "visible",
            partial(_xlsx_values, sheet),
            partial(unsaved, sheet.title),
        )
        for sheet in book(True).worksheets
    }


def _xlsx_cells(sheet: LibraryObject) -> Iterable[Sequence[LibraryObject]]:
    sheet.reset_dimensions()  # some programs declare too small a size, which would drop cells
    return sheet.iter_rows()


def _xlsx_values(sheet: LibraryObject) -> Iterable[Sequence[object]]:
    return ([_displayed_value(cell) for cell in cells] for cells in _xlsx_cells(sheet))


def _displayed_value(cell: LibraryObject) -> object:
    """A cell's value, with the currency or the leading zeros that its format shows."""
    if type(cell.value) is int and cell.value >= 0 and ZERO_PADDED.fullmatch(cell.number_format):
        return str(cell.value).zfill(cell.number_format.count("0"))
    if type(cell.value) in (int, float) and (shown := SHOWN_CURRENCY.search(cell.number_format)):
        return shown[0] + cell_text(cell.value)
    return cell.value


def _calamine_values(book: LibraryObject, name: str) -> Iterable[Sequence[object]]:
    return book.get_sheet_by_name(name).to_python(skip_empty_area=False)


def _check_ods_extent(xml: bytes) -> None:
    """Checks an .ods sheet's size first: a few bytes can repeat a cell over the whole sheet."""
    row = column = width = 0
    for part in ODS_PARTS.finditer(xml):
        repeated = re.search(rb"(?:rows|columns)-repeated=.(\d+)", part[3])
        count = int(repeated[1]) if repeated else 1
        if part[1]:
            row = width = 0
        elif part[2]:
            row, column = row + count, 0
        else:
            column += count
            if b"value" in part[3]:
                width = max(width, column)
                limits.check_shape(row, width, MAX_SHEET_CELLS)


def _rows(sheet: Sheet) -> Iterator[SparseRow]:
    """The rows that hold anything."""
    seen = 0
    for line, values in enumerate(sheet.values(), 1):
        seen += len(values)
        if line > MAX_ROWS or seen > MAX_SHEET_CELLS:
            raise DataError(
                f"by row {line:,} the sheet is past the limit of {MAX_ROWS:,} rows or "
                f"{MAX_SHEET_CELLS:,} cells. Delete stray cells, or save it as CSV."
            )
        texts = {at: cell_text(value) for at, value in enumerate(values) if value is not None}
        if cells := {at: text for at, text in texts.items() if text.strip()}:
            if max(map(len, cells.values())) > limits.MAX_CELL_CHARACTERS:
                raise limits.long_cell(f"row {line}")
            yield line, cells


def _choose_sheet(sheets: dict[str, Sheet], wanted: str | None, known: set[str]) -> str:
    """The `wanted` sheet, or else the first with the `known` columns, or else the longest."""
    names = list(sheets)
    if wanted is not None:
        if name := match_column(wanted, names):
            return name
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return names[int(wanted) - 1]
        raise DataError(
            f"--sheet {wanted!r} is not a sheet.{suggestion(wanted, names)} Give one of "
            f"{listing(names, 30)}, or its position from 1."
        )
    tables = []
    for name in (name for name in names if sheets[name].visible):
        top = [cells for _, cells in islice(_rows(sheets[name]), header.TITLE_ROWS)]
        if len(top := [cells for cells in top if len(cells) > 1]) < 2:
            continue
        tables.append((len(top), name))
        # A sheet that describes the columns has their names too, but not along its top.
        named = max(len(known & set(map(name_key, cells.values()))) for cells in top[:5])
        if 2 * named > len(known):
            return name
    # The longest wins, since a cover sheet may have a few rows of two cells.
    return max(tables, key=lambda table: table[0])[1] if tables else names[0]
