import hashlib
import io
import json
import pickle
import random

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat import DataError
from cfstat.io.serialization import container
from tests.fixtures.make_saved import FIXTURE_DIRECTORY, compute_outputs

VALID_BYTES = (FIXTURE_DIRECTORY / "splines.cfstat").read_bytes()
FIT_KEY_PATH = "policy.reads.transitions"
pytestmark = pytest.mark.filterwarnings("ignore::cfstat.core.errors.CfstatWarning", "ignore::RuntimeWarning")


@pytest.fixture
def load_bytes(tmp_path):
    """Return a function that writes bytes to a temporary file and loads it."""

    def write_and_load_file(data):
        (tmp_path / "file").write_bytes(data)
        return cfstat.load(tmp_path / "file")

    return write_and_load_file


def unpack_bytes(data):
    """Return the parsed JSON and the array bytes of the file contents `data`."""
    _, description, array_bytes = container.unpack_file(io.BytesIO(data))
    return json.loads(description), array_bytes


def pack_bytes(description, array_bytes):
    """Return file contents for `description` and `array_bytes`, with a valid checksum and format version."""
    data = container.pack_file(json.dumps(description).encode(), bytes(array_bytes))
    return b"cfstat 1" + data[8:] if "objects" in description else data


def edit_keys(key_path, data=VALID_BYTES, **updates):
    """Return `data` with `updates` applied to the JSON object at the dotted `key_path`."""
    description, array_bytes = unpack_bytes(data)
    node = description
    for key in filter(None, key_path.split(".")):
        node = node[int(key) if key.isdigit() else key]
    node.update(updates)
    return pack_bytes(description, array_bytes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a fit, policy or history"),
        (b"id,t,z\n1,2,3\n", "not a fit, policy or history"),
        (pickle.dumps({"a": 1}), "not a fit, policy or history"),
        (VALID_BYTES[:-1], "truncated or modified"),
        (VALID_BYTES + b"\n", "truncated or modified"),
        (VALID_BYTES.replace(b"\n", b"\r\n"), "truncated or modified"),
        (b"cfstat 3 whatever follows", "format 3, newer .* Upgrade"),
        (b"cfstat 1 sha256:%s\ntext" % hashlib.sha256(b"text").hexdigest().encode(), "cannot be decompressed"),
        (container.pack_file(b"[" * 100_000, b""), "damaged"),
    ],
    ids=range(9),
)
def test_load_identifies_invalid_containers(load_bytes, data, message):
    with pytest.raises(DataError, match=message):
        load_bytes(data)


def test_load_rejects_invalid_paths(tmp_path):
    for path in (tmp_path, tmp_path / "absent", "", "a\0b", None, 0):
        with pytest.raises(DataError, match="load"):
            cfstat.load(path)


@pytest.mark.parametrize("limit", ["MAX_SAVED_BYTES", "MAX_JSON_BYTES"])
def test_size_limits_apply_to_uncompressed_data(load_bytes, monkeypatch, tmp_path, limit):
    policy = load_bytes(VALID_BYTES)
    monkeypatch.setattr(container, limit, len(VALID_BYTES) + 1 if limit == "MAX_SAVED_BYTES" else 1000)
    with pytest.raises(DataError, match="exceeds the limit"):
        load_bytes(VALID_BYTES)
    with pytest.raises(DataError, match="exceeds the limit"):
        cfstat.save(policy, tmp_path / "again")


def test_load_does_not_execute_code(load_bytes, tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    for data in [
        edit_keys("policy.rule", type="pathlib.Path"),
        edit_keys(f"{FIT_KEY_PATH}.designs.0", formula=code),
        edit_keys(f"{FIT_KEY_PATH}.reward", formula=code),
        edit_keys(f"{FIT_KEY_PATH}.designs.1.factors.0", expression=code),
        edit_keys("data", allowed_by_rule=[[0, code]]),
    ]:
        with pytest.raises(DataError, match="damaged"):
            load_bytes(data)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("", {"history": {}}, "one fit, policy or history"),
        ("policy", {"rule": {"type": "greedy"}}, "'features' is missing"),
        ("policy", {"rule": 0}, "'rule' holds the wrong type"),
        ("policy", {"action_shares": {"array": 10**6}}, "Invalid reference"),
        (
            "policy",
            {"past": {"summaries": [{"function": "lag", "of": 0, "label": -1, "span": 1e9}]}},
            "history features",
        ),
        ("data", {"merged_levels": [[["isle"], 7]]}, "labels"),
        ("data", {"allowed_by_rule": [[9, "pain > 0"]]}, "labels"),
        ("data.covariates.1", {"labels": list(range(1001))}, "labels"),
        ("data.clock", {"step": 0}, "time settings"),
        ("data.clock", {"step": 10**400}, "wrong type"),
        ("policy.rule.features", {"levels": 10**9}, "features"),
        (f"{FIT_KEY_PATH}.reward", {"equations": []}, "one equation for each fold"),
        (f"{FIT_KEY_PATH}.reward.equations.0.location", {"design": -1}, "Invalid reference"),
        (
            f"{FIT_KEY_PATH}.reward.equations.0.location",
            {"bounds": [{"float": "nan"}, 1]},
            "transition model parameters",
        ),
    ],
)
def test_load_rejects_inconsistent_fields(load_bytes, path, keys, message):
    with pytest.raises(DataError, match=message):
        load_bytes(edit_keys(path, **keys))


def test_load_rejects_invalid_history_ids(load_bytes):
    for ids, message in ((["a", "b"], "rows of the history are inconsistent"), (["a"] * 8, "ids are inconsistent")):
        with pytest.raises(DataError, match=message):
            load_bytes(edit_keys("history", (FIXTURE_DIRECTORY / "history.cfstat").read_bytes(), ids=ids))


def test_load_ignores_unknown_key_unless_required(load_bytes):
    extended_bytes = edit_keys("policy", budget={"drug": 0.2})
    assert load_bytes(extended_bytes).summary() == load_bytes(VALID_BYTES).summary()
    with pytest.raises(DataError, match=r"file': it requires 'budget', .* Upgrade cfstat"):
        load_bytes(edit_keys("", extended_bytes, requires=["budget"]))


def test_load_detects_bit_flips_and_truncation(load_bytes):
    rng = random.Random(0)
    for offset in [*range(90), *rng.sample(range(len(VALID_BYTES)), 100)]:
        for data in (
            VALID_BYTES[:offset],
            VALID_BYTES[:offset] + bytes([VALID_BYTES[offset] ^ 1 << rng.randrange(8)]) + VALID_BYTES[offset + 1 :],
        ):
            with pytest.raises(DataError):
                load_bytes(data)


def iterate_entries(node):
    """Yield (container, key) for every entry of the JSON `node`, recursively."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from iterate_entries(value)


def mutate_bytes(data, rng):
    """Return `data` with one random mutation of its JSON or array bytes, and a valid checksum."""
    description, array_bytes = unpack_bytes(data)
    entries = list(iterate_entries(description))
    node, key = rng.choice(entries)
    other_node, other_key = rng.choice(entries)
    invalid_values = [None, True, 0, 1, -1, 10**12, 10**400, 0.5, "", "x", [], {}, {"float": "nan"}, {"float": "inf"}]
    mutation_type = rng.randrange(5)
    if mutation_type == 0:
        del node[key]
    elif mutation_type == 1:
        node[key] = rng.choice(invalid_values)
    elif mutation_type == 2:
        node[key] = json.loads(json.dumps(other_node[other_key]))
    elif mutation_type == 3:
        references = [(node, key) for node, key in entries if key in ("array", "object", "design")]
        node, key = rng.choice([(node, key) for node, key in references if isinstance(node[key], int)])
        node[key] = rng.randrange(node[key] + 2)
    else:
        offset = rng.randrange(len(array_bytes) - 8)
        array_bytes = array_bytes[:offset] + rng.randbytes(8) + array_bytes[offset + 8 :]
    return pack_bytes(description, array_bytes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["2/splines", "2/mixed", "2/network", "2/full", "2/past", "2/habit", "1/mixed", "1/network", "1/full"]
)
def test_mutated_file_raises_or_loads_valid_policy(load_bytes, name):
    rng = random.Random(name)
    data = (FIXTURE_DIRECTORY.parent / f"format-{name}.cfstat").read_bytes()
    table = pd.read_csv(FIXTURE_DIRECTORY / "visits.csv")
    loaded_count = 0
    for _ in range(100):
        try:
            policy = load_bytes(mutate_bytes(data, rng))
            predictions = compute_outputs(policy, table)  # a changed label or column name is a DataError here
        except DataError:
            continue
        assert predictions["chosen"].notna().all()
        assert np.allclose(predictions[list(policy.schema.actions)].sum(axis=1, skipna=False), 1)
        loaded_count += 1
    assert 0 < loaded_count < 75
