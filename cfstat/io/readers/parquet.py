"""Reader for Parquet files and datasets."""

import re
from collections import defaultdict
from pathlib import Path

import pandas as pd
lazy import pyarrow
lazy from pyarrow import dataset, parquet

from cfstat.core.errors import DataError
from cfstat.data.columns import is_categorical
from cfstat.io.readers.options import ReadOptions
from cfstat.io.readers.typed_column import TypedColumn

_INTEGER_PARTITION = re.compile(r"0|-?[1-9]\d{0,17}|__HIVE_DEFAULT_PARTITION__")


def read_parquet(path: Path, read_options: ReadOptions) -> dict[str, TypedColumn]:
    """Read the requested columns of `path`, a Parquet file or a directory that contains one dataset."""
    if path.is_dir():
        table = _read_dataset(path)
    else:
        with path.open("rb") as file:
            table = parquet.read_table(file)
    df = table.to_pandas()
    index_names = [name for name in df.index.names if name is not None and name not in df.columns]
    df = (df.reset_index(index_names) if index_names else df).reset_index(drop=True)
    # Arrow restores only Categoricals of strings. The pandas metadata identifies the others.
    is_ordered = {
        str(entry["name"]): entry["metadata"]["ordered"]
        for entry in (table.schema.pandas_metadata or {}).get("columns", ())
        if entry["pandas_type"] == "categorical"
    }
    columns = {}
    for name, index in read_options.locate_columns(list(df.columns)).items():
        column = df.iloc[:, index]
        if str(column.name) in is_ordered and not is_categorical(column):
            column = column.astype(pd.CategoricalDtype(ordered=is_ordered[str(column.name)]))
        columns[name] = TypedColumn(column)
    return columns


def _read_dataset(directory: Path) -> pyarrow.Table:
    """Concatenate the files under `directory`. Subdirectories named key=value supply the partition columns."""
    if (directory / "_delta_log").exists():
        raise DataError(f"{directory.name} is a Delta Lake table, whose files include deleted rows. Export it first.")
    partition_values = defaultdict(list)
    for subdirectory in sorted(directory.rglob("*=*/")):
        key, _, value = subdirectory.name.partition("=")
        partition_values[key].append(value)
    # Arrow's type inference would merge the ids 007 and 7, and read integers as categories.
    fields = [
        (key, pyarrow.int64() if all(map(_INTEGER_PARTITION.fullmatch, values)) else pyarrow.string())
        for key, values in partition_values.items()
    ]
    partitioning = dataset.partitioning(pyarrow.schema(fields), flavor="hive")
    files = dataset.dataset(directory.absolute(), format="parquet", partitioning=partitioning)
    # Arrow takes the schema from the first file, and would drop or fill the columns in which another file differs.
    column_sets = {frozenset(fragment.physical_schema.names) for fragment in files.get_fragments()}
    if len(column_sets) != 1:
        raise DataError(
            f"{directory.name} is a directory, but does not contain Parquet files with identical columns. "
            "Give the path of one file."
        )
    return files.to_table()
