"""Writing CSV tables, and reading them as spreadsheets export them."""

import csv
import itertools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sigmadice.errors import InputError
from sigmadice.io.files import write_atomically
from sigmadice.io.limits import MAX_TABLE_BYTES, check_file_size

# The start of a cell that a spreadsheet would evaluate. Leading quotes are included, so that escaping is reversible.
FORMULA_PATTERN = r"^('*[=+\-@\t\r])"

_ESCAPED_FORMULA = re.compile("^'" + FORMULA_PATTERN.removeprefix("^"))
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROW_COUNT = 30
_MAX_COLUMN_COUNT = 1000
_MISSING_NUMBER_TEXTS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")


class _Row(NamedTuple):
    """One line of a file, split by one delimiter."""

    delimiter: str
    line_index: int
    cells: list[str]


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file atomically.

    Args:
        path: the destination.
        table: missing values become blanks, and text that a spreadsheet would evaluate gets a leading quote.
    """
    escaped_columns = {
        name: table[name].replace(FORMULA_PATTERN, r"'\1", regex=True) for name in table.select_dtypes(exclude="number")
    }
    header = [re.sub(FORMULA_PATTERN, r"'\1", str(name)) for name in table]
    with write_atomically(path) as temporary_path:
        table.assign(**escaped_columns).to_csv(
            temporary_path, index=False, header=header, float_format="%.8g", lineterminator="\n"
        )


def read_table(
    path: Path,
    required_columns: Collection[str] = (),
    numeric_columns: Collection[str] = (),
    column_filter: Callable[[str], bool] | None = None,
) -> pd.DataFrame:
    """Read a CSV file with any usual delimiter.

    Title rows, empty rows, unnamed columns and spaces around cells are dropped. Column names are normalised to lower
    case with underscores for spaces, and the arguments refer to those names.

    Args:
        path: the file.
        required_columns: the columns that must exist.
        numeric_columns: the columns to parse as floats, if they exist. Others stay text, like `007`.
        column_filter: a predicate on column names, which selects the columns to read; all by default.

    Returns:
        The table, with NaN for blanks.

    Raises:
        InputError: if the file is missing, too large, malformed or not UTF-8, lacks a required column, or has an
            ambiguous number.
    """
    check_file_size(path, MAX_TABLE_BYTES)
    try:
        header = _find_header(path, required_columns)
        all_names = list(map(_normalize_column_name, header.cells))
        if duplicates := [name for index, name in enumerate(all_names) if name and name in all_names[:index]]:
            raise InputError(f"{path}: the column '{duplicates[0]}' appears twice")
        name_by_index = {
            index: name for index, name in enumerate(all_names) if name and (not column_filter or column_filter(name))
        }
        selected_indices = list(name_by_index) if column_filter else None
        numeric_indices = [index for index, name in name_by_index.items() if name in numeric_columns]
        try:
            cells = _read_cells(path, header, selected_indices, numeric_indices)
        except ValueError:  # Some number is in a format that only `_parse_numbers` reads.
            cells = _read_cells(path, header, selected_indices, float_indices=())
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"{path}: {str(error).split('C error: ')[-1].strip()}") from None
    columns = {}
    for index, name in name_by_index.items():
        if name in numeric_columns:
            columns[name] = _parse_numbers(cells.pop(index), header.delimiter, f"{path}, column '{name}'")
        else:
            columns[name] = _parse_text(cells.pop(index))
    return pd.DataFrame(columns, copy=False).dropna(how="all").reset_index(drop=True)


def _unescape_formula(cell: str) -> str:
    return _ESCAPED_FORMULA.sub(r"\1", cell)


def _normalize_column_name(cell: str) -> str:
    return "_".join(_unescape_formula(cell).lower().split())


def _find_header(path: Path, required_columns: Collection[str]) -> _Row:
    """Return the first row with the most `required_columns`, and among those with the most names."""
    with path.open(encoding="utf-8-sig") as file:
        rows = [
            _Row(delimiter, line_index, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            for line_index, line in enumerate(itertools.islice(file, _MAX_TITLE_ROW_COUNT))
            for delimiter in _DELIMITERS
        ]
    if not any(cell.strip() for row in rows for cell in row.cells):
        raise InputError(f"{path}: the file is empty")

    def score_row(row: _Row) -> tuple[int, int]:
        names = list(filter(None, map(_normalize_column_name, row.cells)))
        # Without required columns, the header is the first row with two names: a title fills only one cell.
        name_count = len(names) if required_columns else min(len(names), 2)
        return len(set(required_columns) & set(names)), name_count

    header = max(rows, key=score_row)
    header_names = set(map(_normalize_column_name, header.cells))
    if missing_columns := [name for name in required_columns if name not in header_names]:
        raise InputError(f"{path}: no column '{missing_columns[0]}'")
    if len(header.cells) > _MAX_COLUMN_COUNT:
        raise InputError(f"{path}: past the limit of {_MAX_COLUMN_COUNT:,} columns")
    return header


def _read_cells(
    path: Path, header: _Row, selected_indices: list[int] | None, float_indices: Collection[int]
) -> pd.DataFrame:
    """Return the rows below `header`, with columns labelled by their index."""
    # The header is parsed as a row, because only then does pandas refuse a row with too many cells.
    cells = pd.read_csv(
        path,
        encoding="utf-8-sig",
        sep=header.delimiter,
        header=None,
        skiprows=header.line_index,
        usecols=selected_indices,
        dtype={index: float if index in float_indices else object for index in range(len(header.cells))},
        keep_default_na=False,
        na_values={index: ["", header.cells[index]] for index in float_indices},
        skipinitialspace=True,
    )
    return cells[1:]


def _parse_text(cells: pd.Series) -> pd.Series:
    text_by_cell = {cell: _unescape_formula(cell.strip()) or np.nan for cell in cells.unique()}
    return cells.map(text_by_cell).astype("str")


def _parse_numbers(cells: pd.Series, delimiter: str, error_prefix: str) -> pd.Series:
    if cells.dtype == float:
        return cells
    distinct_cells = cells.unique().tolist()
    # A spreadsheet that writes decimal commas uses another delimiter, and never writes a decimal point.
    has_decimal_commas = delimiter != "," and not any("." in cell for cell in distinct_cells)
    number_by_cell = {}
    for cell in distinct_cells:
        text = cell.strip().lstrip("'").replace("\N{MINUS SIGN}", "-")
        if has_decimal_commas:
            text = text.replace(",", ".")
        try:
            number_by_cell[cell] = np.nan if text.lower() in _MISSING_NUMBER_TEXTS else float(text)
        except ValueError:
            raise InputError(f"{error_prefix}: '{cell[:40]}' is not a plain number, such as 1234.5") from None
    return cells.map(number_by_cell).astype(float)
