"""A variant of a file gives the same Panel as the canonical file, or an error that names the required option."""

import gzip
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from linearmodels.datasets import wage_panel

from cfstat.core.errors import DataError
from cfstat.data import Panel, decode_trajectories, encode_panel
from cfstat.io.readers.dispatch import read_panel, read_table

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have fewer")
CLEAN = """\
id,t,z,state,action,reward
007,2024-01-06,Māori,1.5,None,-2.25
007,2024-01-13,Māori,1234.5,call,1
007,2024-01-20,Māori,,,
7,2024-01-06,White,0.1,call,3
7,2024-01-13,White,2,,
"""
EXPECTED = pd.DataFrame(
    {
        "id": ["007"] * 3 + ["7"] * 2,
        "t": pd.to_datetime(["2024-01-06", "2024-01-13", "2024-01-20", "2024-01-06", "2024-01-13"]),
        "z": ["Māori"] * 3 + ["White"] * 2,
        "state": [1.5, 1234.5, np.nan, 0.1, 2],
        "action": ["None", "call", None, "call", None],
        "reward": [-2.25, 1, np.nan, 3, np.nan],
    }
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def replace_empty_fields(marker):
    return re.sub(r"(?<=,)(?=,|\n)", marker, CLEAN)


def format_as_r_output(text, sep=",", row_name_header='"",'):
    lines = re.sub(r"(?<![^,\n])(?!NA\b)([A-Za-z]\w*)", r'"\1"', text).splitlines()
    return "\n".join(
        [row_name_header + lines[0], *(f'"{index}",{line}' for index, line in enumerate(lines[1:]))]
    ).replace(",", sep)


def assert_equals_expected_panel(panel):
    expected = Panel(EXPECTED)
    assert panel.schema == expected.schema
    pd.testing.assert_frame_equal(
        decode_trajectories(panel.rows, panel.schema), decode_trajectories(expected.rows, expected.schema)
    )


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="trial.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


TEXT_VARIANTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typeset minus": CLEAN.replace("-2.25", "−2.25"),
    "title": "Trial export, May\nsite;3\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n7", "\n\n,,,,,\n  \n7"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": CLEAN.replace("call", ' "call" '),
    "header case": CLEAN.replace("id,t,z,state", "ID,T,Z,State "),
    "trailing separator": CLEAN.replace("\n", ",\n").replace("reward,", "reward"),
    "decomposed accents": CLEAN.replace("ā", "a\u0304", 1),
    "day first": re.sub(r"2024-01-(\d\d)", r"\1/01/2024", CLEAN),
    "stata dates": re.sub(r"2024-01-(\d\d)", r"\1jan2024", CLEAN),
    "stata blanks": replace_empty_fields("."),
    "readr": replace_empty_fields("NA"),
    "write.csv": format_as_r_output(replace_empty_fields("NA")),
    "write.table": format_as_r_output(replace_empty_fields("NA"), " ", ""),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_read_panel_accepts_text_variants(write_file, variant):
    assert_equals_expected_panel(read_panel(write_file(TEXT_VARIANTS[variant])))


@pytest.mark.parametrize("variant", ["clean", "decimal commas", "title", "tabs", "write.csv"])
def test_read_table_accepts_text_variants_without_roles(write_file, variant):
    assert_equals_expected_panel(Panel(read_table(write_file(TEXT_VARIANTS[variant]))))


def test_read_panel_decompresses_gzip_and_applies_encoding(write_file):
    assert_equals_expected_panel(read_panel(write_file(gzip.compress(CLEAN.encode()), "trial.CSV.gz")))
    path = write_file(CLEAN.encode("utf-16"))
    assert_equals_expected_panel(read_panel(path, encoding="utf-16"))
    with pytest.raises(DataError, match="encoding="):
        read_panel(path)


def test_read_panel_distinguishes_na_label_from_missing_value(write_file):
    panel = read_panel(write_file(CLEAN.replace("White", "NA").replace("call", "NA")))
    assert (panel.schema.world_labels, panel.schema.actions) == (("Māori", "NA"), ("NA", "None"))
    from_r = read_panel(write_file(format_as_r_output(replace_empty_fields("NA")).replace("call", "NA")))
    assert from_r.rows.observations.action.tolist() == [1, 0, -1, 0, -1]
    with pytest.raises(DataError, match="'z' is blank"):
        read_panel(write_file(format_as_r_output(replace_empty_fields("NA").replace("White", "NA"))))
    path = write_file(replace_empty_fields("NA").replace("White", "NA"))
    with pytest.raises(DataError, match="may be a label or a missing value"):
        read_panel(path)
    assert read_panel(path, na="").schema.world_labels == ("Māori", "NA")


def test_read_panel_masks_declared_missing_code(write_file, tmp_path):
    assert_equals_expected_panel(
        read_panel(write_file(replace_empty_fields("-99").replace("-99\n", "-99.0\n")), na=-99)
    )
    assert read_panel(write_file(CLEAN.replace("007", "8")), na=7).rows.ids.tolist() == [7, 8]
    EXPECTED.fillna({"state": -99, "action": "?"}).to_parquet(tmp_path / "trial.parquet")
    assert_equals_expected_panel(read_panel(tmp_path / "trial.parquet", na=[-99, "?"]))


def test_ambiguous_decimal_and_date_require_option(write_file):
    path = write_file("id;t;z;state;action;reward\n1;0;F;1.234;1;1\n1;1;F;2.500;1;1\n")
    with pytest.raises(DataError, match=r"may be 1\.234 or 1234.*decimal="):
        read_panel(path)
    assert read_panel(path, decimal=".").table.state.tolist() == [1.234, 2.5]
    path = write_file("id,t,z,state,action,reward\n1,01/02/2024,F,1,1,1\n1,01/03/2024,F,2,1,1\n")
    with pytest.raises(DataError, match=r"more than one way.*date_format="):
        read_panel(path)
    assert read_panel(path, date_format="%d/%m/%Y").schema.time_index.unit == "months"
    assert read_panel(path, date_format="%m/%d/%Y").schema.time_index.unit == "days"


def test_read_panel_preserves_floats_and_long_ids(write_file):
    rows = [f"{2**53 + index},0,F,{value!r},1,1" for index, value in enumerate([0.1 + 0.2, 1 / 3])]
    panel = read_panel(write_file("\n".join([CLEAN.split()[0], *rows])))
    assert panel.rows.ids.tolist() == [2**53, 2**53 + 1]
    assert panel.table.state.tolist() == [0.1 + 0.2, 1 / 3]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        (CLEAN.split()[0], "a.csv", "no rows"),
        (CLEAN.replace("1234.5", "1,234.5"), "a.csv", "Line 3 has 7 fields"),
        (CLEAN.replace(",call", ',"call'), "a.csv", "quote on or before line 5"),
        (CLEAN.replace("1234", "12\0\0"), "a.csv", "Line 3 of a.csv contains a NUL byte"),
        (CLEAN.replace("ā", "a").encode("utf-16-le"), "a.csv", "NUL byte.*encoding="),
        *((CLEAN.replace("call", error), "a.csv", "spreadsheet") for error in ("#NAME?", "#WERT!", "####", "Err:502")),
        (CLEAN[:-4], "a.csv", "Line 6 has 4 fields"),
        (CLEAN.replace("0.1", "#DIV/0!"), "a.csv", "contains '#DIV/0!'"),
        (EUROPEAN.replace("0,1", "lost"), "a.csv", "holds 'lost'"),
        (CLEAN.replace("reward", "state"), "a.csv", "several columns named 'state'"),
        (CLEAN.replace("reward", "gain"), "a.csv", "no column 'reward'.*'gain'"),
        (gzip.compress(CLEAN.encode())[:-9], "a.csv.gz", "cannot be read"),
        *(
            (CLEAN, f"a.{suffix}", "cannot be read")
            for suffix in ("xlsx", "parquet", "dta", "rds", "sav", "sas7bdat", "xpt", "xls")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:pandas.io.stata")
def test_read_panel_rejects_invalid_files(write_file, content, name, message):
    with pytest.raises(DataError, match=message):
        read_panel(write_file(content, name))


def test_read_excel_selects_sheet_and_header(tmp_path):
    path = tmp_path / "trial.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"note": ["a", "b"], "by": ["c", "d"]}).to_excel(writer, sheet_name="Notes")
        EXPECTED.rename(columns=str.upper).to_excel(writer, sheet_name="Data", startrow=2, startcol=1, index=False)
    assert_equals_expected_panel(read_panel(path))
    workbook = openpyxl.load_workbook(path)
    workbook.copy_worksheet(workbook["Data"])["E4"] = "#DIV/0!"
    workbook.save(path)
    with pytest.raises(DataError, match="Name one with sheet="):
        read_panel(path)
    assert_equals_expected_panel(read_panel(path, sheet=2))
    with pytest.raises(DataError, match="#DIV/0!"):
        read_panel(path, sheet="Data Copy")


def test_read_parquet_and_stata_match_dataframe(tmp_path):
    EXPECTED.set_index(["id", "t"]).to_parquet(tmp_path / "a.parquet")
    labels = {"reward": {1: "one"}, "state": {2: "mild"}}
    EXPECTED.to_stata(tmp_path / "a.dta", version=118, convert_dates={"t": "td"}, value_labels=labels)
    for name in ("a.parquet", "a.dta"):
        assert_equals_expected_panel(read_panel(tmp_path / name))


def test_read_table_applies_fitted_schema(write_file):
    schema = Panel(EXPECTED.assign(z=["01"] * 3 + ["1"] * 2, action=["NA", "call", None, "call", None])).schema
    df = read_table(write_file("Title\nID;T;Z;STATE;Action;note\n7;13.01.2024;1;2,5;NA;x\n"), schema=schema)
    observations = encode_panel(df, schema).rows.observations
    assert (observations.z.tolist(), observations.state.tolist(), observations.action.tolist()) == ([1], [[2.5]], [0])


def test_read_panel_reads_wage_panel_with_decimal_commas(tmp_path):
    df = wage_panel.load()
    df.to_csv(tmp_path / "wages.csv", sep=";", decimal=",")
    roles = {"id": "nr", "t": "year", "z": ["black", "hisp"], "state": "hours", "action": "union", "reward": "lwage"}
    panel = read_panel(tmp_path / "wages.csv", covariates="educ", **roles)
    assert panel.tidy().transitions.sum() == 545 * 7
    assert panel.rows.reward[panel.position].tolist() == df.lwage.tolist()
