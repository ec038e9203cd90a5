"""Files that store types, labels and formulas are read as their own programs show them."""

import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import rdata

from cfstat.core.errors import DataError
from cfstat.data import Panel, encode_panel
from cfstat.io.readers.dispatch import read_panel, read_table

R_FIXTURES = Path(__file__).parents[1] / "fixtures" / "r"
TABLE = pd.DataFrame(
    {
        "id": np.repeat(range(20), 3),
        "t": [0, 1, 2] * 20,
        "z": np.repeat([1, 2], 30),
        "state": [1, 2, 3, 4] * 15,
        "action": [0, 1] * 30,
        "reward": np.arange(60) / 7,
    }
)
HEALTH = {1: "poor", 2: "fair", 3: "good", 4: "excellent"}
SAS_DAY_FORMATS = ("MONYY7.", "EURDFDD10.", "MONNAME3.", "YEAR4.", "QTR1.")
CARE = {0: "usual", 1: "call"}


def repeat_values(*values):
    return np.resize(values, len(TABLE))


def list_values(column):
    return [None if pd.isna(cell) else cell for cell in column]


@pytest.fixture(params=["dta", "sav"])
def write_labelled_file(request, tmp_path):
    def write_table(labels, table=TABLE, **columns):
        path = tmp_path / f"trial.{request.param}"
        table = table.assign(**columns)
        if request.param == "dta":
            table.to_stata(path, write_index=False, value_labels=labels)
        else:
            pyreadstat.write_sav(table, str(path), variable_value_labels=labels)
        return path

    return write_table


@pytest.mark.parametrize("na", [9, "not recorded", {"action": [9]}])
def test_labelled_missing_code_requires_na_or_real(write_labelled_file, na):
    path = write_labelled_file({"action": CARE | {9: "not recorded"}}, action=repeat_values(0, 1, 1, 9))
    assert read_panel(path, na=na).schema.actions == ("usual", "call")
    with pytest.raises(DataError, match=r"9 \(not recorded\).*na=.*real="):
        read_panel(path)
    assert read_panel(path, real=9).schema.actions == ("usual", "call", "not recorded")


def test_labelled_scale_preserves_order(write_labelled_file):
    path = write_labelled_file(
        {"state": HEALTH | {9: "keine Angabe"}, "site": HEALTH},
        state=repeat_values(4, 2, 9, 1, 3),
        site=TABLE.id % 4 + 1,
    )
    with pytest.raises(DataError, match="keine Angabe"):
        read_panel(path)
    schema = read_panel(path, na={"state": 9}, covariates="site").schema
    assert (schema.states[0].labels, schema.states[0].ordered) == (tuple(HEALTH.values()), True)
    assert schema.covariates[0].is_nominal
    assert read_panel(path, real=9).schema.states[0].is_nominal


@pytest.mark.parametrize("role", ["state", "reward"])
@pytest.mark.parametrize(("code", "text"), [(99, "Refused"), (11, "Don't know"), (99, "verweigert"), (-1, "filtro")])
def test_nonresponse_code_in_numeric_column_requires_declaration(write_labelled_file, role, code, text):
    path = write_labelled_file({role: {0: "none", code: text}}, **{role: repeat_values(*range(11), code)})
    with pytest.raises(DataError, match=rf"na=\{{'{role}': \[{code}\]\}}"):
        read_panel(path)
    with pytest.raises(DataError, match=text):
        Panel(read_table(path))
    assert list_values(read_panel(path, na={role: code}).table[role][:12]) == [*range(11), None]
    assert list_values(read_panel(path, real={role: code}).table[role][:12]) == [*range(11), code]


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ({0: "none", 10: "worst"}, range(11)),
        ({0: "none", 100: "worst"}, [0, *range(20, 80, 5), 100]),
        ({-1: "worse", 1: "better"}, [-1, 0, 1]),
        ({1: "low", 2: "mid", 3: "mid"}, [1, 2, 3, 4]),
        ({90: "90 or older"}, range(70, 91)),
    ],
)
def test_partly_labelled_scale_is_numeric(write_labelled_file, labels, values):
    panel = read_panel(write_labelled_file({"state": labels}, state=repeat_values(*values)))
    assert panel.schema.states[0].labels is None
    assert panel.table.state.tolist() == repeat_values(*values).tolist()


def test_group_labels_are_disambiguated_and_allow_unknown(write_labelled_file):
    assert read_panel(write_labelled_file({"z": {1: "other", 2: "other"}})).schema.world_labels == (
        "other (1)",
        "other (2)",
    )
    assert read_panel(write_labelled_file({"z": {1: "F", 2: "Unknown"}})).schema.world_labels == ("F", "Unknown")


@pytest.mark.parametrize(
    ("labels", "false_code", "true_code"), [({0: "alive", 1: "dead"}, 0, 1), ({1: "Yes", 2: "No"}, 2, 1)]
)
def test_labelled_flags_are_read_as_booleans(write_labelled_file, labels, false_code, true_code):
    path = write_labelled_file(
        {"dead": labels, "may": labels},
        dead=repeat_values(false_code, false_code, true_code),
        may=repeat_values(false_code, true_code),
    )
    rows = read_panel(path, terminal="dead", allowed={1: "may"}).rows
    assert rows.is_terminal.tolist() == [False, False, True] * 20
    assert rows.observations.available[:, 0].tolist() == [False, True] * 30


def test_schema_determines_label_representation(write_labelled_file):
    labels = {"state": {1: "none", 4: "worst", 9: "Refused"}, "action": CARE}
    for schema in (read_panel(write_labelled_file(labels)).schema, Panel(TABLE).schema):
        observations = encode_panel(
            read_table(write_labelled_file(labels, TABLE[:1]), schema=schema), schema
        ).rows.observations
        assert (observations.state.tolist(), observations.action.tolist()) == ([[1]], [0])
        with pytest.raises(DataError, match="Refused"):
            read_table(write_labelled_file(labels, TABLE[:1], state=9), schema=schema)


@pytest.mark.parametrize(("option", "expected_value"), [("na", None), ("real", 99)])
def test_schema_retains_na_and_real(write_labelled_file, option, expected_value):
    path = write_labelled_file({"state": {99: "Refused"}}, state=repeat_values(1, 2, 3, 99))
    schema = read_panel(path, **{option: 99}).schema
    assert list_values(read_table(path, schema=schema).state[:4]) == [1, 2, 3, expected_value]


def test_read_spss_applies_declared_metadata(tmp_path):
    path = tmp_path / "trial.zsav"
    pyreadstat.write_sav(
        TABLE.assign(state=repeat_values(1, 2, 3, 98, 99), action=repeat_values("a", "b", "b", "x")),
        str(path),
        compress=True,
        variable_value_labels={"state": HEALTH | {99: "Refused"}, "action": {"a": "usual", "b": "call"}},
        missing_ranges={"state": [{"lo": 90, "hi": 99}], "action": ["x"]},
        variable_measure={"state": "nominal"},
    )
    panel = read_panel(path)
    assert list_values(panel.table.state[:5]) == ["poor", "fair", "good", None, None]
    assert list_values(panel.table.action[:4]) == ["usual", "call", "call", None]
    assert panel.schema.states[0].is_nominal
    assert list_values(read_panel(path, real=99).table.state[3:5]) == [None, "Refused"]


@pytest.mark.parametrize(
    ("suffix", "display_format"),
    [
        ("sav", "ADATE10"),
        ("sav", "MOYR8"),
        ("sav", "DATETIME20"),
        ("xpt", "E8601DT19."),
        ("sav", "WKYR10"),
        ("xpt", "FRADFDT20."),
        *(("xpt", name) for name in SAS_DAY_FORMATS),
    ],
)
def test_read_spss_and_sas_convert_date_formats(tmp_path, suffix, display_format):
    dates = repeat_values(*np.array(["2024-01-01", "2024-02-01", "2024-03-01"], dtype="datetime64[s]"))
    epoch = np.datetime64("1582-10-14" if suffix == "sav" else "1960-01-01")
    counts = (dates - epoch) / np.timedelta64(1, "D" if display_format in SAS_DAY_FORMATS else "s")
    write = pyreadstat.write_sav if suffix == "sav" else pyreadstat.write_xport
    write(TABLE.assign(t=counts), str(tmp_path / f"a.{suffix}"), variable_format={"t": display_format})
    pd.testing.assert_frame_equal(read_panel(tmp_path / f"a.{suffix}").table, TABLE.assign(t=dates), check_dtype=False)


def test_read_xport_rejects_truncated_or_multiple_tables(tmp_path):
    path = tmp_path / "a.xpt"
    pyreadstat.write_xport(TABLE, str(path))
    data = path.read_bytes()
    for content, message in ((data[:-100], "truncated"), (data + data[240:], "several tables")):
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            read_panel(path)


def test_stata_weeks_are_evenly_spaced_across_years(tmp_path):
    weeks = repeat_values(*np.array(["2023-12-17", "2023-12-24", "2024-01-01"], dtype="datetime64[s]"))
    TABLE.assign(t=weeks).to_stata(tmp_path / "a.dta", convert_dates={"t": "tw"})
    assert read_panel(tmp_path / "a.dta").tidy().transitions.sum() == 40


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("dta", "float32"), ("dta", "float64"), ("parquet", "float32"), ("parquet", "Float32")]
)
def test_single_precision_is_read_as_shortest_decimal(tmp_path, suffix, dtype):
    table = TABLE.assign(state=repeat_values(0.6, 0.7, 99.9).astype("float32"), id=123456792 + 8.0 * TABLE.id)
    table = table.astype({"state": dtype, "id": dtype})
    path = tmp_path / f"a.{suffix}"
    (table.to_stata if suffix == "dta" else table.to_parquet)(path)
    panel = read_panel(path, na=99.9)
    assert list_values(panel.table.state[:3]) == [0.6, 0.7, None]
    assert panel.rows.ids[0] == 123456792


@pytest.mark.parametrize("ordered", [False, True])
def test_read_parquet_restores_numeric_categoricals(tmp_path, ordered):
    table = TABLE.assign(state=pd.Categorical(repeat_values(3, 10, np.nan, 1), [1, 3, 10], ordered=ordered))
    table.to_parquet(tmp_path / "a.parquet")
    assert read_panel(tmp_path / "a.parquet").schema == Panel(table).schema


@pytest.mark.parametrize("name", ["trial.csv", "trial.dta"])
def test_read_panel_reads_clusters_weights_and_column_na(tmp_path, name):
    table = TABLE.assign(School=(TABLE.id // 2).astype(str).str.zfill(2), W=1.5 + TABLE.id % 2)
    (table.to_csv if name.endswith("csv") else table.to_stata)(tmp_path / name)
    panel = read_panel(tmp_path / name, cluster="school", weights="w", na={"state": 1})
    assert (panel.table.school.tolist(), panel.table.w.tolist()) == (table.School.tolist(), table.W.tolist())
    assert panel.table.isna().sum().sum() == 15
    assert {"school", "w"} <= set(read_table(tmp_path / name, schema=panel.schema))
    with pytest.raises(DataError, match="na= names 'stat'"):
        read_panel(tmp_path / name, na={"stat": 1})


def test_read_r_converts_column_classes():
    table = read_table(R_FIXTURES / "visits.rds", na={"score": "Refused"})
    expected = {
        "z": ["Māori"] * 3,
        "t": list(pd.date_range("2024-01-01", periods=3, freq="7D")),
        "action": ["10", "2", None],
        "reward": [1, 0, None],
        "day": [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-02"), None],
        "clock": list(pd.date_range("2024-03-09 22:00", periods=3, tz="America/New_York")),
        "long": [2**53 + 1] * 3,
        "count": [0, 1, None],
        "scaled": [-1] * 3,
        "flag": [True, False, None],
        "text": ["0.3", None, "2"],
        "latin": ["café"] * 3,
        "with_na": ["a", None, "b"],
        "since": [0, 1, 2],
    }
    assert {name: list_values(table[name][:3]) for name in expected} == expected
    assert table.clock.dt.hour.tolist() == [22] * 6
    assert list_values(table.score) == [1, 2, 3, None, None, 2]


@pytest.mark.filterwarnings("ignore:Some groups have fewer")
@pytest.mark.parametrize("name", ["visits.rds", "workspace.RData"])
def test_read_r_builds_panel_and_rejects_nested_columns(name):
    panel = read_panel(R_FIXTURES / name, id="long", state=["state", "severity"])
    assert panel.rows.ids.tolist() == [2**53 + 1, 2**53 + 2]
    assert (panel.schema.time_index.describe_step(), panel.schema.actions) == ("1 week", ("2", "10"))
    assert (panel.schema.states[1].labels, panel.schema.states[1].ordered) == (("none", "mild", "bad"), True)
    for state, message in (("basis", "list or a matrix"), ("nested", "list or a matrix"), ("score", "Refused")):
        with pytest.raises(DataError, match=message):
            read_panel(R_FIXTURES / name, state=state)


@pytest.mark.filterwarnings("ignore:Some groups have fewer")
def test_read_r_accepts_ordered_factor_as_time():
    assert read_panel(R_FIXTURES / "visits.rds", t="visit").rows.lengths.tolist() == [3, 3]


def test_read_r_finds_data_frame_in_list():
    assert read_table(R_FIXTURES / "workspace.RData", sheet="notes$sites").to_dict("list") == {
        "site": [1, 2],
        "size": [3, 4],
    }


def test_read_r_rejects_file_without_data_frame(tmp_path):
    rdata.write_rds(tmp_path / "a.rds", np.eye(2))
    with pytest.raises(DataError, match=r"no data frame.*saveRDS"):
        read_table(tmp_path / "a.rds")


@pytest.fixture
def write_workbook(tmp_path):
    def write_cells(old_xml=b"", new_xml=b"", merge=None, **cell_values):
        path = tmp_path / "trial.xlsx"
        TABLE.assign(action=TABLE.action.map(CARE), unused="=1/0").to_excel(path, index=False, engine="openpyxl")
        workbook = openpyxl.load_workbook(path)
        for cell, value in cell_values.items():
            workbook.active[cell] = value
        if merge:
            workbook.active.merge_cells(merge)
        workbook.save(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in parts.items():
                archive.writestr(
                    name, content.replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>").replace(old_xml, new_xml)
                )
        return path

    return write_cells


def test_read_excel_rejects_error_cell_unless_declared(write_workbook):
    path = write_workbook(E3="#REF!")
    with pytest.raises(DataError, match=r"'action' contains '#REF!'.*na="):
        read_panel(path)
    assert list_values(read_panel(path, na="#REF!").table.action[:3]) == ["usual", None, "usual"]


@pytest.mark.parametrize(
    ("formula_xml", "value"),
    [
        (b"><f>1+1</f><v></v>", "rejected"),  # openpyxl
        (b"><f>1+1</f><v>0</v>", "rejected"),  # XlsxWriter
        (b' t="str"><f>1+1</f>', "rejected"),
        (b"><f>1+1</f><v>2</v>", 2),
        (b' t="str"><f>""</f><v></v>', None),
    ],
)
def test_read_excel_requires_cached_formula_values(write_workbook, formula_xml, value):
    path = write_workbook(b"><f>1+1</f><v></v>", formula_xml, F3="=1+1")
    if value == "rejected":
        with pytest.raises(DataError, match=r"'reward' contains formulas.*F3"):
            read_panel(path)
    else:
        assert list_values(read_panel(path).table.reward)[1] == value


def test_read_excel_fills_merged_rows(write_workbook):
    assert read_panel(write_workbook(merge="E2:E4")).table.action[:4].tolist() == ["usual"] * 3 + ["call"]


def test_read_r_expands_altrep_vectors_as_r_prints_them():
    table = read_table(R_FIXTURES / "compact.rds")
    expected = pd.read_csv(R_FIXTURES / "compact.csv", dtype=str)
    for name in expected.columns.drop("instant"):
        values = table[name].dt.strftime("%Y-%m-%d") if name == "midnight" else table[name]
        assert [str(value).removesuffix(".0") for value in values.dropna()] == expected[name].dropna().tolist(), name


def test_read_r_preserves_instants_without_time_zone():
    table = read_table(R_FIXTURES / "compact.rds")
    midnights = pd.date_range("2024-03-29", periods=6, tz="Europe/Berlin")
    assert table.midnight.tolist() == midnights.tolist()
    assert table.midnight.dt.hour.tolist() == [0] * 6
    assert table.instant.tolist() == (midnights + pd.to_timedelta(range(1, 7), unit="min")).tolist()
    assert str(table.instant.dt.tz) == "UTC"


@pytest.mark.parametrize("name", ["table_space.txt", "table_tab.txt"])
def test_read_table_skips_r_row_names(name):
    columns = {name: list_values(column) for name, column in read_table(R_FIXTURES / name).items()}
    assert columns == {"id": [101, 102, 103], "sex": ["F", "M", None], "pain": [2.5, 3, 4]}


def test_read_table_rejects_unquoted_r_row_names():
    with pytest.raises(DataError, match=r"row\.names = FALSE"):
        read_table(R_FIXTURES / "table_unquoted.txt")


def test_read_table_finds_header_with_unnamed_columns(tmp_path):
    (tmp_path / "a.csv").write_text("Title\nid,,pain,\n1,,2.5,\n2,a,3,b\n")
    assert read_table(tmp_path / "a.csv").to_dict("list") == {"id": [1, 2], "pain": [2.5, 3]}


@pytest.mark.parametrize(
    ("display_format", "value", "expected"),
    [
        ("%-td", 21915, "2020-01-01"),
        ("%dD_m_Y", -1, "1959-12-31"),
        ("%tc", 21915 * 86_400_000 + 1500, "2020-01-01 00:00:01.5"),
        ("%tC", 21915 * 86_400_000 + 27_000, "2020-01-01"),
        ("%tC", 4565 * 86_400_000 + 1000, "1972-07-01"),
        ("%tm", 721, "2020-02-01"),
        ("%-tq", 241, "2020-04-01"),
        ("%th", 121, "2020-07-01"),
        ("%ty", 2020, "2020-01-01"),
    ],
)
def test_read_stata_converts_date_formats(tmp_path, display_format, value, expected):
    table = pd.DataFrame({"x": np.array([float(value), np.nan, "a"], dtype=object)})
    pyreadstat.write_dta(
        table, tmp_path / "a.dta", variable_format={"x": display_format}, missing_user_values={"x": ["a"]}
    )
    assert list_values(read_table(tmp_path / "a.dta").x) == [pd.Timestamp(expected), None, None]


def test_read_stata_applies_real_to_special_missing_values(tmp_path):
    path = tmp_path / "a.dta"
    values = np.array([1.0, 2.0, "a", "b"], dtype=object)
    pyreadstat.write_dta(
        pd.DataFrame({"sex": values, "pain": values}),
        path,
        missing_user_values={"sex": ["a", "b"], "pain": ["a", "b"]},
        variable_value_labels={"sex": {1: "F", 2: "M", "a": "Other"}},
    )
    assert list_values(read_table(path).sex) == ["F", "M", None, None]
    assert list_values(read_table(path).pain) == [1, 2, None, None]
    for real in ("Other", {"sex": ".a"}):
        assert list_values(read_table(path, real=real).sex) == ["F", "M", "Other", None]
    with pytest.raises(DataError, match=r"'\.a'.*'pain' is read as numbers"):
        read_table(path, real=".a")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("жен", "cp1251"), ("café", "latin-1"), ("café", "utf-8"), ("é", "mac_roman"), ("여", "euc_kr")],
)
def test_read_stata_applies_encoding(tmp_path, text, encoding):
    raw_text = text.encode(encoding).decode("latin-1")
    pd.DataFrame({"x": [raw_text], "y": [1]}).to_stata(tmp_path / "a.dta", version=117)
    assert read_table(tmp_path / "a.dta", encoding=encoding).x.tolist() == [text]


def test_encoding_overrides_spss_declaration(tmp_path):
    path = tmp_path / "a.sav"
    pyreadstat.write_sav(pd.DataFrame({"x": ["é"]}), path)
    content = path.read_bytes().replace((65001).to_bytes(4, "little"), (1252).to_bytes(4, "little"))
    path.write_bytes(content.replace(b"UTF-8", b"CP850"))
    assert read_table(path).x.tolist() != ["é"]
    assert read_table(path, encoding="utf-8").x.tolist() == ["é"]


@pytest.mark.parametrize("partition_columns", [["t"], ["site", "z"]])
def test_read_parquet_dataset(tmp_path, partition_columns):
    table = TABLE.assign(site=repeat_values("007", "7"))
    table.to_parquet(tmp_path / "trial", partition_cols=partition_columns, index=False)
    (tmp_path / "trial" / "_SUCCESS").touch()
    actual = read_table(tmp_path / "trial").sort_values(["id", "t"], ignore_index=True)
    pd.testing.assert_frame_equal(actual, table, check_like=True)


def test_read_parquet_rejects_directory_of_unrelated_files(tmp_path):
    with pytest.raises(DataError, match="is a directory"):
        read_table(tmp_path)
    TABLE.to_parquet(tmp_path / "a.parquet")
    TABLE[["id", "z"]].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(DataError, match="identical columns"):
        read_table(tmp_path)


def test_schema_retains_real_special_missing_value(tmp_path):
    path = tmp_path / "a.dta"
    pyreadstat.write_dta(
        TABLE.assign(action=np.array([0.0, 1.0, "a"] * 20, dtype=object)),
        path,
        missing_user_values={"action": ["a"]},
        variable_value_labels={"action": CARE | {"a": "other"}},
    )
    schema = read_panel(path, real=".a").schema
    assert schema.actions == ("usual", "call", "other")
    assert list_values(read_table(path, schema=schema).action[:3]) == ["usual", "call", "other"]
