"""Files are written atomically, and text that resembles a formula is escaped."""

import csv
import os

import numpy as np
import openpyxl
import pandas as pd
import pytest

from cfstat.core.errors import DataError
from cfstat.io.readers.dispatch import read_table
from cfstat.io.writers import TABLE_SUFFIXES, check_writable, write_atomically, write_table

TEXTS = ["=1+1", "+A1", "-A1", "@A1", "plain"]
TABLE = pd.DataFrame(
    {"=name": TEXTS, "value": [-1.5, np.nan, 2, 3, 4], "mixed": pd.Categorical([-1, "=A1"] * 2 + [-1])}
)


def test_write_csv_escapes_formulas_but_not_numbers(tmp_path):
    write_table(TABLE.replace("plain", "a\r=A1").set_axis([0] * 5), tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="") as file:
        text_column, value_column, mixed_column = zip(*csv.reader(file))
    assert text_column == ("'=name", "'=1+1", "'+A1", "'-A1", "'@A1", "a\r=A1")
    assert (value_column[1:3], mixed_column[1:3]) == (("-1.5", ""), ("-1", "'=A1"))


def test_write_excel_stores_formula_text_as_strings(tmp_path):
    write_table(TABLE.assign(long=2**60), tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [(text, "s") for text in ["=name", *TEXTS]]
    assert (sheet["B2"].value, sheet["B3"].value, sheet["D2"].value) == (-1.5, None, str(2**60))
    with pytest.raises(DataError, match="control character"):
        write_table(TABLE.assign(text="\x01"), tmp_path / "a.xlsx")


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_write_table_round_trips(tmp_path, suffix):
    write_table(TABLE, tmp_path / f"a{suffix}")
    df = read_table(tmp_path / f"a{suffix}")
    assert df["=name"].tolist() == TEXTS
    np.testing.assert_array_equal(df.value, TABLE.value)


def test_failed_write_preserves_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(DataError, match="No space left"):
        write_atomically(tmp_path / "a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_preserves_permissions_and_symlinks(tmp_path):
    reference_path, output_path, link_path = tmp_path / "usual", tmp_path / "new", tmp_path / "link"
    reference_path.touch()
    write_atomically(output_path, b"1")
    assert output_path.stat().st_mode == reference_path.stat().st_mode
    output_path.chmod(0o600)
    link_path.symlink_to(output_path)
    write_atomically(link_path, b"2")
    assert (link_path.is_symlink(), output_path.read_bytes(), output_path.stat().st_mode & 0o777) == (True, b"2", 0o600)


def test_unwritable_paths_raise_data_error(tmp_path):
    for path, message in [
        (tmp_path, "is a directory"),
        (tmp_path / "no" / "a", "no directory"),
        (tmp_path / ("a" * 300), "long"),
    ]:
        with pytest.raises(DataError, match=message):
            check_writable(path)
    with pytest.raises(DataError, match="must end in"):
        write_table(TABLE, tmp_path / "a.doc")
    assert not list(tmp_path.iterdir())
