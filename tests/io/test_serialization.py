import copy
import dataclasses
import datetime
import decimal
import io
import json
import os
import pickle
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat import History
from cfstat.io.serialization import codecs, container
from cfstat.io.serialization.format import deserialise_objects, serialise_object
from cfstat.transitions.model import EquationSystem
from cfstat.transitions.specification import ModelSpecification
from tests.fixtures.make_saved import (
    FIXTURE_DIRECTORY,
    compute_first_history,
    compute_outputs,
    fit_models,
    make_survey_table,
    make_visit_table,
)

FORMAT_1_NAMES = ["splines", "mixed", "network", "full", "random", "logged", "fit"]
MODEL_NAMES = [*FORMAT_1_NAMES, "past", "habit", "guarded", "bounded", "tree", "stages", "entry"]
FORMAT_2_NAMES = [*MODEL_NAMES, "paths/order", "paths/resolving", "paths/context", "single/single"]
FORMAT_1_DIRECTORY = FIXTURE_DIRECTORY.with_name("format-1")
pytestmark = pytest.mark.filterwarnings("ignore::cfstat.core.errors.CfstatWarning")


@pytest.fixture(scope="module")
def models():
    return fit_models()


@pytest.fixture(scope="module")
def trial():
    return cfstat.simulate(cfstat.linear_design(), people=60, seed=0)


def read_contents(path):
    """Return the parsed JSON and the array bytes of the saved file at `path`."""
    with open(path, "rb") as file:
        _, description, array_bytes = container.unpack_file(file)
    return json.loads(description), array_bytes


def assert_fields_equal(loaded, original, field_path=""):
    """Assert recursively that the fields of `loaded` equal those of `original`, excluding training rows."""
    if isinstance(original, cfstat.TransitionFit):
        original = original.without_rows()
    if dataclasses.is_dataclass(original):
        assert type(loaded) is type(original), field_path
        for field in dataclasses.fields(original):
            assert_fields_equal(
                getattr(loaded, field.name), getattr(original, field.name), f"{field_path}.{field.name}"
            )
    elif isinstance(original, tuple):
        for pair in zip(loaded, original, strict=True):
            assert_fields_equal(*pair, field_path)
    else:
        np.testing.assert_array_equal(loaded, original, field_path)


def round_trip(saved, directory):
    """Save `saved` in `directory` and return the loaded copy."""
    cfstat.save(saved, directory / "round_trip")
    return cfstat.load(directory / "round_trip")


def collect_records():
    """Return every Record codec that the format modules declare."""
    modules = [module for name, module in sys.modules.items() if name.startswith("cfstat.io.serialization.format.")]
    candidates = [candidate for module in modules for candidate in vars(module).values()]
    candidates += [
        record
        for candidate in candidates
        if isinstance(candidate, codecs.TaggedUnion)
        for record in candidate.records.values()
    ]
    return {candidate for candidate in candidates if isinstance(candidate, codecs.Record)}


@pytest.mark.slow
def test_loaded_models_predict_identically_without_heavy_imports(models, tmp_path):
    tables = [
        make_survey_table(person_count=40, seed=5),
        make_survey_table(),
    ]  # the training table is transformed out of fold
    pd.to_pickle(tables, tmp_path / "tables.pkl")
    for name, model in models.items():
        cfstat.save(model, tmp_path / f"{name}.cfstat")
    script = f"""
import sys, pandas as pd, cfstat
from tests.fixtures.make_saved import compute_outputs
directory = sys.argv[1]
tables = pd.read_pickle(directory + "/tables.pkl")
models = {{name: cfstat.load(f"{{directory}}/{{name}}.cfstat") for name in {MODEL_NAMES}}}
results = {{name: [compute_outputs(model, table) for table in tables] for name, model in models.items()}}
pd.to_pickle(results, directory + "/results.pkl")
assert not {{"torch", "statsmodels", "plotnine"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True, cwd=FIXTURE_DIRECTORY.parents[2])
    for name, actual in pd.read_pickle(tmp_path / "results.pkl").items():
        for table, result in zip(tables, actual, strict=True):
            pd.testing.assert_frame_equal(result, compute_outputs(models[name], table), check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_save_load_round_trip_is_byte_identical(models, name, tmp_path):
    cfstat.save(models[name], tmp_path / "first")
    loaded = cfstat.load(tmp_path / "first")
    cfstat.save(loaded, tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert loaded.summary() == models[name].summary()
    assert_fields_equal(loaded, models[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_pickle_and_deepcopy_preserve_predictions(models, name):
    table = make_survey_table(person_count=10, seed=2)
    for model in (models[name], cfstat.load(FIXTURE_DIRECTORY / f"{name}.cfstat")):
        copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
        expected = compute_outputs(model, table)
        for clone in [*copies, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]:
            pd.testing.assert_frame_equal(compute_outputs(clone, table), expected)


@pytest.mark.parametrize(
    "path",
    [*(FORMAT_1_DIRECTORY / name for name in FORMAT_1_NAMES), *(FIXTURE_DIRECTORY / name for name in FORMAT_2_NAMES)],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_fixture_files_reproduce_recorded_predictions(path, tmp_path):
    loaded = cfstat.load(path.with_suffix(".cfstat"))
    for saved in (loaded, round_trip(loaded, tmp_path)):
        actual = pd.read_csv(
            io.StringIO(compute_outputs(saved, pd.read_csv(path.with_name("visits.csv"))).to_csv(index=False))
        )
        expected = pd.read_csv(path.with_suffix(".csv"))
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-6, atol=1e-7)


def test_format_1_labels_ols_tables_of_other_models():
    fit = cfstat.load(FORMAT_1_DIRECTORY / "mixed.cfstat").transitions
    assert fit.tidy()["term"].str.startswith("OLS: ").all()
    assert "tabulates OLS" in fit.summary()
    ols_fit = cfstat.load(FORMAT_1_DIRECTORY / "splines.cfstat").transitions
    assert "tabulates OLS" not in ols_fit.summary()
    assert (ols_fit.tidy()["term"][0], ols_fit.history, ols_fit.specification.reward.requested_noise) == (
        "Intercept",
        "none",
        "additive",
    )


def test_format_1_preserves_cross_fitting_folds():
    fit = cfstat.load(FORMAT_1_DIRECTORY / "splines.cfstat").transitions
    table = make_visit_table()
    assert fit.transform(table)["pain[north]"].sum() == pytest.approx(766.298785599, rel=1e-9)


def test_every_field_of_a_saved_class_is_stored_or_derived():
    covered = {
        record.cls: {*record.derived, *(name for name, _ in record.keys.values())} for record in collect_records()
    }
    covered |= {
        ModelSpecification: {"initial", "state", "reward"},
        EquationSystem: {"names", "response_types", "equations", "tiers", "resolving", "shifts"},
    }
    for cls, names in covered.items():
        assert {field.name for field in dataclasses.fields(cls)} == names, (
            f"Every field of {cls.__name__} needs a format key."
        )


def test_fixture_files_cover_every_record_type():
    used_types = {
        type(component)
        for path in FIXTURE_DIRECTORY.glob("*.cfstat")
        for component in deserialise_objects(serialise_object(cfstat.load(path)))
    }
    assert used_types == {record.cls for record in collect_records()}


def test_every_key_is_documented():
    page = (FIXTURE_DIRECTORY.parents[2] / "docs" / "saved-files.md").read_text(encoding="utf-8")
    assert {key for record in collect_records() for key in record.keys if f"`{key}`" not in page} == set()


@pytest.mark.parametrize("directory", [FORMAT_1_DIRECTORY, FIXTURE_DIRECTORY], ids=["1", "2"])
def test_load_preserves_shared_references(directory):
    policy = cfstat.load(directory / "network.cfstat")
    model = policy.transitions.models[0]
    (learner,) = model.ensembles
    assert policy.schema is policy.transitions.schema is learner.design.schema
    assert all(
        (getattr(equation, "mean", None) or equation.location).ensemble is learner for equation in model.joint.equations
    )


def test_round_trip_preserves_separate_policy_and_fit_schemas(trial, tmp_path):
    fit = cfstat.fit_transitions("~ state * z + action", trial)
    policy = cfstat.fit_policy(
        cfstat.Panel(trial.assign(site=trial["id"] % 12), cluster="site"), transitions=fit, tolerance=None
    )
    assert_fields_equal(round_trip(policy, tmp_path), policy)


@pytest.mark.parametrize(
    ("times", "time_options"),
    [
        (pd.bdate_range("2024-01-03", periods=30), {"step": "weekday"}),
        (pd.date_range("2024-03-29", periods=30, freq="12h").tz_localize("Europe/Paris"), {}),
        (np.arange(30) * 7.0 + np.arange(30) % 2, {"windows": 7}),
    ],
    ids=["weekdays", "local", "windows"],
)
def test_round_trip_preserves_time_settings(trial, times, time_options, tmp_path):
    table = trial.assign(t=times[trial["t"].to_numpy()])
    policy = cfstat.fit_policy(cfstat.Panel(table, **time_options), method="unaware")
    assert_fields_equal(round_trip(policy, tmp_path), policy)


ID_FACTORIES = {
    "text": "p{}".format,
    "integer": int,
    "huge": lambda n: 2**63 + n,
    "float": lambda n: n / 2,
    "mixed": lambda n: n if n % 2 else str(n),
    "uuid": lambda n: uuid.UUID(int=n),
    "decimal": decimal.Decimal,
    "date": lambda n: datetime.date(2000, 1, 1 + n),
    "instant": lambda n: pd.Timestamp(2000, 1, 1 + n, tz="Asia/Tokyo"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [("past", kind) for kind in ID_FACTORIES]
    + [(name, "text") for name in ("habit", "guarded", "bounded", "tree", "stages", "entry")],
)
def test_loaded_policy_resumes_from_loaded_history(models, name, kind, tmp_path):
    policy = models[name]
    table = make_survey_table(person_count=6, seed=3)
    table["patient"] = [ID_FACTORIES[kind](n % 6) for n in range(len(table))]
    loaded = round_trip(policy, tmp_path)
    history = compute_first_history(policy, table)
    for start in (6, 12, 18):
        rows = table[start : start + 6]
        previous_actions = table["care"][start - 6 : start].tolist()
        actions, actual_history = loaded.step(rows, round_trip(history, tmp_path), previous_action=previous_actions)
        expected, history = policy.step(rows, history, previous_action=previous_actions)
        assert actions.equals(expected)
        assert_fields_equal(actual_history, history)


def test_fixture_policy_resumes_from_fixture_history():
    policy, history = (cfstat.load(FIXTURE_DIRECTORY / f"{name}.cfstat") for name in ("past", "history"))
    table = pd.read_csv(FIXTURE_DIRECTORY / "visits.csv")
    assert isinstance(history, History)
    actions, _ = policy.step(table[8:16], history, previous_action=table["care"][:8].tolist())
    assert actions.tolist() == pd.read_csv(FIXTURE_DIRECTORY / "past.csv")["chosen"][8:16].tolist()


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_history_file_has_owner_only_permissions(tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "old").chmod(0o644)  # touch() would apply the umask
    for name in ("old", "new"):
        cfstat.save(cfstat.load(FIXTURE_DIRECTORY / "history.cfstat"), tmp_path / name)
        assert (tmp_path / name).stat().st_mode & 0o077 == 0


def test_no_ids_and_no_rows_are_saved(tmp_path):
    table = cfstat.simulate(cfstat.linear_design(), people=1000, seed=0)
    table["id"] = "person-" + table["id"].astype(str)
    policy = cfstat.fit_policy(table, tolerance=None)
    cfstat.save(policy, tmp_path / "policy")
    assert "person-" not in json.dumps(read_contents(tmp_path / "policy")[0])
    # The sketch and the baseline both have a fixed size; test_monitor.py checks the baseline.
    cfstat.save(dataclasses.replace(policy, drift_baseline=None), tmp_path / "bare")
    assert len(read_contents(tmp_path / "bare")[1]) < 8 * (4096 + 1000)
    with pytest.raises(cfstat.DataError, match="no training rows"):
        cfstat.load(tmp_path / "policy").transitions.augment()


@pytest.mark.parametrize("labels", [(False, True), (1, 2**60 + 1), (0.1, 1.5), ("007", "7"), ("None", "医\n\x1b")])
def test_round_trip_preserves_label_types(trial, labels, tmp_path):
    table = trial.assign(z=[labels[code] for code in trial["z"]])
    cfstat.save(cfstat.fit_policy(table, transitions="~ state * z + action", tolerance=None), tmp_path / "policy")
    assert repr(cfstat.load(tmp_path / "policy").schema.world_labels) == repr(labels)


def test_load_accepts_large_offsets_and_restrictive_rules(trial, tmp_path):
    table = trial.assign(state=1e9 + trial["state"], reward=np.exp(trial["reward"]) - 1e7, born=1900 + trial["id"])
    panel = cfstat.Panel(table, covariates="born", allowed={0: "born > 1800", 1: "born > 1800"})
    policy = cfstat.fit_policy(panel, transitions="~ state * z + action + log(born)", tolerance=None)
    cfstat.save(policy, tmp_path / "policy")
    assert cfstat.load(tmp_path / "policy").predict(table).equals(policy.predict(table))


class IdentityPreprocessor(cfstat.Preprocessor):
    def preprocess_single_step(self, z, xt, xtm1=None, atm1=None, rtm1=None):
        return xt

    def preprocess_multiple_steps(self, zs, xs, actions, rewards=None):
        return xs if rewards is None else (xs, rewards)


def test_save_rejects_unsupported_objects_and_preserves_existing_file(trial, tmp_path):
    path = tmp_path / "policy"
    path.write_text("old")
    policy = cfstat.fit_policy(trial, transitions=IdentityPreprocessor(), tolerance=None)
    with pytest.raises(cfstat.DataError, match="IdentityPreprocessor: saved files cannot contain code"):
        cfstat.save(policy, path)
    with pytest.raises(cfstat.DataError, match="not DataFrame"):
        cfstat.save(trial, path)
    with pytest.raises(cfstat.DataError, match="would not load again"):
        cfstat.save(dataclasses.replace(cfstat.load(FIXTURE_DIRECTORY / "random.cfstat"), gamma="high"), path)
    assert path.read_text() == "old"


class CustomNN(cfstat.NN):
    pass


def test_save_rejects_custom_learners(trial, tmp_path):
    from sklearn.linear_model import Ridge

    fit = cfstat.fit_transitions("~ state * z + action", trial, model=Ridge())
    policies = [
        cfstat.fit_policy(trial, transitions=fit, tolerance=None),
        cfstat.fit_policy(trial, method="full", model=Ridge()),
    ]
    for saved in (fit, *policies, dataclasses.replace(fit, settings=CustomNN())):
        with pytest.raises(cfstat.DataError, match=r"(Ridge|CustomNN): saved files cannot contain code.*pickle"):
            cfstat.save(saved, tmp_path / "file")


def test_failed_write_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "policy.cfstat").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(cfstat.DataError, match="No space"):
        cfstat.save(cfstat.load(FIXTURE_DIRECTORY / "random.cfstat"), tmp_path / "policy.cfstat")
    with pytest.raises(cfstat.DataError, match="No space"):
        cfstat.save(cfstat.load(FIXTURE_DIRECTORY / "history.cfstat"), tmp_path / "history.cfstat")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_fitting_lm_avoids_heavy_imports():
    script = """
import sys, cfstat
cfstat.fit_policy(cfstat.simulate(cfstat.linear_design(), people=100, seed=0), model="lm").summary()
print(sorted({"torch", "statsmodels", "plotnine"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
