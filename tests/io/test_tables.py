"""CSV tables: spreadsheet dialects, ambiguous input and formula escaping."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmadice.errors import InputError
from sigmadice.io.tables import read_table, write_table

PLAIN_CSV = "image,patient,x\na.png,007,1.5\nsé b.png,NA,\n"
CSV_DIALECTS = {
    "semicolons and decimal commas": PLAIN_CSV.replace(",", ";").replace("1.5", "1,5"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "header case": PLAIN_CSV.replace("image,patient,x", " Image ,PATIENT,X"),
    "empty rows": "\n,,\n" + PLAIN_CSV.replace("1.5\n", "1.5\n\n,,\n") + " , ,\n",
    "title rows": "Cases, by image\nExported 2024\n\n" + PLAIN_CSV,
    "separator line": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "unnamed columns": PLAIN_CSV.replace("\n", ",,\n"),
    "spaces and quotes": PLAIN_CSV.replace("a.png,007", '"a.png", 007 '),
}


@pytest.mark.parametrize("text", [PLAIN_CSV, *CSV_DIALECTS.values()], ids=["clean", *CSV_DIALECTS])
def test_spreadsheet_dialects_give_the_same_table(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    expected = pd.DataFrame({"image": ["a.png", "sé b.png"], "patient": ["007", "NA"], "x": [1.5, np.nan]})
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.csv", ["image"], ["x"]), expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"picture,x\na,1\n", "no column 'image'"),
        (b"image,Image\na,b\n", "twice"),
        (b"image,x\na,b,1\n", "line 2"),
        (b'image,x\na,"1,234"\n', "'1,234' is not a plain number"),
        (b"image;x\na;1,5\nb;1.234\n", "'1,5' is not a plain number"),
        ("image\né\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_malformed_or_ambiguous_table_is_refused(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"t.csv.*{cause}"):
        read_table(tmp_path / "t.csv", ["image"], ["x"])


def test_only_selected_columns_are_read(tmp_path):
    (tmp_path / "t.csv").write_text(PLAIN_CSV)
    table = read_table(tmp_path / "t.csv", numeric_columns=["x"], column_filter=lambda name: name != "image")
    assert list(table) == ["patient", "x"] and table["x"][0] == 1.5


@given(st.lists(st.text("=+-@'a0,;\"é\n ", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_text_round_trips_with_formulas_escaped(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    write_table(path, pd.DataFrame({"case": texts, "=n": -1.0}))
    assert read_table(path, numeric_columns=["=n"]).to_dict("list") == {"case": texts, "=n": [-1.0] * len(texts)}
    raw_cells = pd.read_csv(path, dtype=str, header=None)
    assert not any(cell[0] in "=+-@" for cell in [*raw_cells[0], raw_cells[1][0]])
