import html
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cfstat
from cfstat.cli import main
from tests.fixtures.make_saved import FIXTURE_DIRECTORY, make_visit_table

ROLE_OPTIONS = "--id patient --t day --z site --state pain --action care --reward relief"
ROLE_ARGUMENTS = {"id": "patient", "t": "day", "z": "site", "state": "pain", "action": "care", "reward": "relief"}
FIXED_FORMULA = "--formula '~ state * action + z'"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in a directory that contains trial.csv and visits.csv."""
    monkeypatch.chdir(tmp_path)
    cfstat.simulate(cfstat.linear_design(), people=60, seed=0).to_csv("trial.csv", index=False)
    make_visit_table().to_csv("visits.csv", index=False)

    def invoke_main(command_line, expected_status=0):
        exit_status = main(shlex.split(command_line))
        output = capsys.readouterr()
        assert exit_status == expected_status, output.err
        return output

    return invoke_main


@pytest.fixture
def published_audits(monkeypatch):
    """Record (audit, page options) for each call of `to_html`, instead of rendering the page, which is slow."""
    calls = []
    monkeypatch.setattr(cfstat.Audit, "to_html", lambda self, path, **page: calls.append((self, page)))
    return calls


def read_page_text(path):
    page = re.sub(r"<style.*?</style>", "", Path(path).read_text(encoding="utf-8"), flags=re.DOTALL)
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


@pytest.mark.slow
def test_audit_writes_page_and_json_for_wage_panel(run_command):
    from linearmodels.datasets import wage_panel

    wages = wage_panel.load()
    wages["ethnicity"] = np.select([wages["black"] == 1, wages["hisp"] == 1], ["Black", "Hispanic"], "Other")
    wages["next_wage"] = wages.groupby("nr")["lwage"].shift(-1)
    wages.to_csv("wages.csv", index=False)
    roles = "--id nr --t year --z ethnicity --state lwage --state hours --action union --reward next_wage"
    run_command(f"audit wages.csv {roles} --output page.html --json page.json --draws 20 --title 'Unions <b> & wages'")
    text = read_page_text("page.html")
    actual = json.loads(Path("page.json").read_text())
    assert all(phrase in text for phrase in ("Unions <b> & wages", "Hispanic", "cfstat audit DATA"))
    assert not re.search(r"\bnan\b", text, re.IGNORECASE)
    estimates = pd.DataFrame(actual["estimates"])
    assert len(estimates) == 10
    assert np.isfinite(estimates[["estimate", "std_error", "conf_low", "conf_high"]].to_numpy(float)).all()
    assert list(actual["verdicts"]) == ["fair", "full", "unaware", "random", "logged"]
    assert actual["checks"]


def test_demo_distinguishes_fair_and_unaware_policies(run_command, published_audits):
    assert run_command("demo").err == ""
    verdicts = published_audits[0][0].verdicts
    assert (verdicts["fair"], verdicts["unaware"], verdicts["logged"]) == ("fair", "unfair", "unfair")


@pytest.mark.slow
def test_audit_forwards_options_and_records_reproducible_command(run_command, published_audits):
    evaluation_options = "--tolerance 0.1 --value-method fqe --gamma 0.5 --horizon 4 --level 0.8 --draws 20 --seed 4"
    run_command(
        f"audit ./trial.csv -o page.html {FIXED_FORMULA} --noise additive "
        f"--behaviour '~ z' {evaluation_options} --show-people"
    )
    trial = pd.read_csv("trial.csv")
    fit = cfstat.fit_transitions("~ state * action + z", trial, noise="additive", seed=4)
    options = {"tolerance": 0.1, "method": "fqe", "gamma": 0.5, "horizon": 4, "level": 0.8, "draws": 20, "seed": 4}
    expected = cfstat.audit(trial, transitions=fit, behaviour="~ z", **options)
    (actual, page) = published_audits[0]
    pd.testing.assert_frame_equal(actual.tidy(), expected.tidy())
    assert actual.options == expected.options
    assert page["people"]
    assert "trial.csv" not in page["call"]
    run_command(page["call"].removeprefix("cfstat ").replace("DATA", "trial.csv"))
    assert published_audits[1][1] == page
    pd.testing.assert_frame_equal(published_audits[1][0].tidy(), actual.tidy())


@pytest.mark.slow
def test_audit_inherits_roles_from_saved_policy(run_command, published_audits):
    run_command(
        f"fit visits.csv {ROLE_OPTIONS} --merge isle south --allowed drug 'pain >= -1' --method unaware -o nurse.cfstat"
    )
    make_visit_table().rename(columns={"patient": "who"}).assign(chance=1 / 3).to_csv("other.csv", index=False)
    run_command("audit visits.csv --policy nurse.cfstat --draws 20 -o page.html")
    run_command("audit other.csv --policy nurse.cfstat --draws 20 -o page.html --id who --propensity chance")
    (first, _), (second, _) = published_audits
    assert list(first.verdicts) == ["nurse"]
    pd.testing.assert_frame_equal(second.fairness["nurse"].tidy(), first.fairness["nurse"].tidy())
    assert second.values["nurse"].estimate != first.values["nurse"].estimate  # only values use the propensities


@pytest.mark.filterwarnings("ignore::cfstat.core.errors.CfstatWarning")
def test_fit_transform_and_predict_equal_the_library(run_command):
    extra_options = "--covariates age --allowed drug 'pain >= -1' --allowed walk open --merge-small --merge-into south"
    model = "--formula 'lead(pain) ~ ns(pain, 3) + site + care' --folds 2 --kind relief -20: --setting ridge 0.1"
    assert (
        run_command(
            f"fit visits.csv {ROLE_OPTIONS} {extra_options} {model} "
            "--tolerance none --gamma 0.5 --seed 2 -o policy.cfstat"
        ).err
        == ""
    )
    panel = cfstat.read_panel(
        "visits.csv", **ROLE_ARGUMENTS, covariates="age", allowed={"drug": "pain >= -1", "walk": "open"}
    )
    panel = panel.merge_levels(into="south")
    settings = cfstat.LM(ridge=0.1)
    fit = cfstat.fit_transitions(
        "lead(pain) ~ ns(pain, 3) + site + care", panel, folds=2, kinds={"relief": (-20, None)}, model=settings, seed=2
    )
    policy = cfstat.fit_policy(panel, transitions=fit, model=settings, gamma=0.5, seed=2, tolerance=None)
    cfstat.save(policy, "expected.cfstat")
    assert Path("policy.cfstat").read_bytes() == Path("expected.cfstat").read_bytes()

    make_visit_table(person_count=30, seed=9).sample(frac=1, random_state=0).drop(columns="relief").to_csv(
        "new.csv", index=False
    )
    new_table = pd.read_csv("new.csv")
    run_command("predict policy.cfstat new.csv --probabilities -o actions.csv")
    expected = new_table[["patient", "day"]].join(
        [policy.predict(new_table), policy.predict_proba(new_table).add_prefix("p[")]
    )
    pd.testing.assert_frame_equal(pd.read_csv("actions.csv").rename(columns=lambda name: name.rstrip("]")), expected)
    for flag, method in (("", fit.transform), ("--counterfactuals", fit.counterfactuals)):
        run_command(f"transform policy.cfstat new.csv {flag} -o fair.tsv")
        pd.testing.assert_frame_equal(pd.read_csv("fair.tsv", sep="\t"), method(new_table), check_dtype=False)


def test_fit_reuses_saved_transition_model(run_command):
    run_command(f"fit trial.csv {FIXED_FORMULA} --transitions-only -o fit.cfstat")
    run_command("fit trial.csv --transitions fit.cfstat --tolerance none -o later.cfstat")
    run_command(f"fit trial.csv {FIXED_FORMULA} --tolerance none -o direct.cfstat")
    two_step_policy = cfstat.load("later.cfstat")
    one_step_policy = cfstat.load("direct.cfstat")
    np.testing.assert_array_equal(two_step_policy.rule.coefficients, one_step_policy.rule.coefficients)
    assert "no policy" in run_command("predict fit.cfstat trial.csv -o actions.csv", 2).err


def test_fit_forwards_read_options_and_roles(run_command):
    table = pd.read_csv("trial.csv").assign(z=lambda df: df["z"].map({0: "né", 1: "ça"}))
    table[["action", "reward"]] = table.groupby("id")[["action", "reward"]].shift()
    table["died"] = (table["t"] == table["t"].max()) & (table["id"] % 2 == 0)
    table["t"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * table["t"], unit="D")).dt.strftime("%d/%m/%Y")
    text = "Exported\n" + table.to_csv(index=False, sep="|", decimal=",", na_rep="-99")
    Path("odd.txt").write_bytes(text.encode("cp1252"))
    read_options = "--encoding cp1252 --sep '|' --decimal , --skip 1 --na -99 --date-format %d/%m/%Y"
    run_command(
        f"fit odd.txt {read_options} --timing previous --step week "
        f"--terminal died --terminal-reward 0 {FIXED_FORMULA} --transitions-only -o odd.cfstat"
    )
    fit = cfstat.load("odd.cfstat")
    expected_fit = cfstat.fit_transitions("~ state * action + z", pd.read_csv("trial.csv"))
    assert (fit.schema.world_labels, fit.schema.terminal, fit.schema.time_index.increment) == (("né", "ça"), "died", 7)
    np.testing.assert_allclose(fit.tidy()["estimate"], expected_fit.tidy()["estimate"])


def test_fit_parses_network_settings(run_command):
    run_command(
        "fit trial.csv --method full --model nn --setting hidden 4,3 --setting epochs 2 --setting one-hot no -o p"
    )
    assert cfstat.load("p").settings == cfstat.NN(hidden=(4, 3), epochs=2, one_hot=False)


def test_replicate_forwards_options(run_command, monkeypatch):
    calls = []
    monkeypatch.setattr("cfstat.replicate", lambda output, **options: calls.append((output, options)))
    run_command("replicate -o study.html --model nn --replications 3 --minutes 2 --jobs -1 --checkpoint runs --seed 5")
    options = {"model": cfstat.NN(), "replications": 3, "minutes": 2, "n_jobs": -1, "checkpoint": "runs", "seed": 5}
    assert calls == [("study.html", options)]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("audit absent.csv -o page.html", "no file 'absent.csv'"),
        ("audit trial.csv", "--output"),
        ("audit trial.csv -o page.html --state pain", "'pain'"),
        ("audit trial.csv -o page.html --z id", "id= is --id; z= is --z."),
        ("audit trial.csv -o page.html --reward a --reward b", "more than once"),
        ("audit trial.csv -o page.html --step fortnight", "step= is --step"),
        ("audit trial.csv -o page.html --step step=2", "step='step=2'"),
        ("audit trial.csv -o page.html --encoding klingon", "encoding= is --encoding"),
        ("audit trial.csv -o page.html --timing previous", "timing= is --timing"),
        ("audit trial.csv -o page.html --formula '~ open(state)'", "cannot be used"),
        ("audit trial.csv -o page.html --tolerance nan", "tolerance= is --tolerance"),
        ("audit trial.csv -o page.html --jobs 0", "n_jobs= is --jobs"),
        ("audit trial.csv -o page.html --template absent", "no template"),
        ("audit trial.csv -o page.html --policy trial.csv", "not a fit, policy or history"),
        ("audit trial.csv -o page.html --policy p --noise additive", "--noise would have no effect"),
        ("fit trial.csv -o p --allowed 7 'state > 0'", "allowed= is --allowed"),
        ("fit trial.csv -o p --allowed 1 'state > 0' --allowed 1 'state < 3'", "twice"),
        ("fit trial.csv -o p --kind state wavy", "kinds= is --kind"),
        ("fit trial.csv -o p --kind state a:b", "--kind"),
        ("fit trial.csv -o p --setting hidden 4", "not among"),
        ("fit trial.csv -o p --setting ridge much", "--setting ridge"),
        ("fit trial.csv -o p --method full --folds 2", "--folds would have no effect"),
        ("fit trial.csv -o p --transitions-only --gamma 0.5", "--gamma would have no effect"),
        ("predict absent trial.csv -o actions.csv", "Cannot load"),
        ("dance", "No such command"),
        # The input is also missing, which shows that outputs are validated first.
        ("audit absent.csv -o nowhere/page.html", "no directory"),
        ("audit absent.csv -o page.html --json .", "is a directory"),
        ("audit absent.csv -o page.html --json ./page.html", "another output"),
        ("predict absent absent.csv -o actions.doc", "must end in"),
        ("demo -o ''", "not the path"),
        ("replicate -o nowhere/page.html", "no directory"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_2(run_command, command_line, message):
    output = run_command(command_line, 2)
    assert message in output.err
    assert re.fullmatch(r"Error: .*\n", output.err)
    assert sorted(os.listdir()) == ["trial.csv", "visits.csv"]


def test_commands_reject_output_that_is_an_input(run_command):
    run_command("fit trial.csv --method random -o policy.csv")
    os.symlink("trial.csv", "soft.csv")
    os.link("trial.csv", "hard.csv")
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    for command_line in (
        "audit trial.csv -o ./trial.csv",
        "audit trial.csv -o page.html --json soft.csv",
        "audit trial.csv --policy policy.csv -o policy.csv",
        "fit trial.csv -o hard.csv",
        "predict policy.csv trial.csv -o policy.csv",
        "transform policy.csv soft.csv -o trial.csv",
    ):
        assert "would overwrite an input" in run_command(command_line, 2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


def test_warning_is_one_line_with_option_hint(run_command):
    output = run_command(f"fit visits.csv {ROLE_OPTIONS} --method random -o policy")
    assert re.fullmatch(r"Warning: Some groups .*'isle'.* --merge-small .*\n", output.err)
    assert (
        "'isle' (2)" in run_command(f"fit visits.csv {ROLE_OPTIONS} --merge north south --method random -o policy").err
    )


def test_audit_summary_is_followed_by_option_hints(run_command, published_audits, monkeypatch):
    summary = "Declare its kind (kinds=), or set unknown=1."
    monkeypatch.setattr(cfstat.Audit, "summary", lambda self: summary)
    output = run_command("audit trial.csv -o page.html --reward none --draws 10")
    assert output.out.startswith(f"{summary}\n\nOn the command line, kinds= is --kind.\n")


def test_output_escapes_control_characters_and_formulas(run_command):
    table = pd.read_csv("trial.csv")
    name = "pain\x1b[2J\u202e"
    table = table.assign(id="=1+" + table["id"].astype(str), action=table["action"].map({0: "@rest", 1: "+go"}))
    table.assign(z=table["z"].map({0: "[bold]\x07", 1: "医"})).rename(columns={"state": name}).to_csv("odd.csv")
    output_text = run_command(f"fit odd.csv --state '{name}' --tolerance none -o policy").out
    assert all(text in output_text for text in (r"pain\x1b[2J\u202e", r"[bold]\x07", "医"))
    output_text += run_command("fit odd.csv -o policy '\x1b[2J'", 2).err + run_command("fit odd.csv -o policy", 2).err
    assert not set(output_text) & set("\x1b\x07\u202e")
    run_command("predict policy odd.csv -o actions.csv")
    actions = pd.read_csv("actions.csv")
    assert actions["id"].tolist() == ("'" + table["id"]).tolist()
    assert set(actions["action"]) == {"'@rest", "'+go"}


def test_help_and_version_load_neither_pandas_nor_numpy():
    script = """
import sys
from cfstat.cli import commands, main
for args in (["--version"], ["--help"], *([name, "--help"] for name in commands.commands)):
    assert main(args) == 0
assert not {"pandas", "numpy"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith(f"cfstat {cfstat.__version__}\n")


def test_subprocess_exits_with_2_without_traceback(tmp_path):
    command = [sys.executable, "-m", "cfstat", "fit", "医.csv", "-o", "policy"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (2, "Error: There is no file '\\u533b.csv'.\n")


def test_fit_can_ignore_a_state(run_command):
    for argument, ignored in (("state", ["state"]), ("''", [])):
        run_command(f"fit trial.csv {FIXED_FORMULA} --ignore {argument} --tolerance none -o policy")
        assert cfstat.load("policy").ignored == ignored


def test_commands_forward_history_option(run_command, published_audits):
    run_command("fit trial.csv --history none -o policy.cfstat")
    assert cfstat.load("policy.cfstat").transitions.history == "none"
    run_command("fit trial.csv --history none --method full -o full.cfstat")
    run_command(f"audit trial.csv {FIXED_FORMULA} --history none --draws 10 -o page.html")
    assert published_audits[0][0].policies["fair"].transitions.history == "none"
    assert (
        "--history would have no"
        in run_command("audit trial.csv --policy full.cfstat --history none -o page.html", 2).err
    )


@pytest.mark.parametrize("command", ["predict --probabilities", "transform", "transform --counterfactuals"])
def test_late_entry_requires_new_flag(run_command, command):
    run_command(f"fit trial.csv {FIXED_FORMULA} --tolerance none -o policy.cfstat")
    pd.read_csv("trial.csv").query("t >= 3").to_csv("late.csv", index=False)
    error_message = run_command(f"{command} policy.cfstat late.csv -o out.csv", 2).err
    assert "new= is --new" in error_message
    run_command(f"{command} policy.cfstat late.csv --new -o out.csv")


@pytest.mark.parametrize("command", ["predict {}", "transform {}", "audit --policy {}", "fit --transitions {}"])
def test_commands_reject_history_file(run_command, command):
    Path("people.cfstat").write_bytes((FIXTURE_DIRECTORY / "history.cfstat").read_bytes())
    output = "out.csv" if command.startswith(("predict", "transform")) else "out"
    assert "contains people's History" in run_command(f"{command.format('people.cfstat')} trial.csv -o {output}", 2).err


def test_effects_command_writes_the_library_result(run_command):
    output = run_command("effects trial.csv --formula '~ state' --reference 1 --gamma 0.5 --level 0.9 -o effects.csv")
    expected = cfstat.estimate_effects("~ state", pd.read_csv("trial.csv"), reference=1, gamma=0.5, level=0.9)
    pd.testing.assert_frame_equal(pd.read_csv("effects.csv"), expected.tidy())
    assert "Joint test of effect modification" in output.out


def test_action_label_is_a_policy_and_a_reference(run_command, published_audits):
    run_command("audit trial.csv --policy 1 --reference 0 --draws 10 -o page.html")
    [(result, page_options)] = published_audits
    assert result.policies == {"always 1": 1}
    assert result.comparisons.set_index("comparison").loc["gain over reference", "against"] == "always 0"
    assert "--policy 1 " in page_options["call"]
    assert "neither a file nor one of the actions" in run_command("audit trial.csv --policy 2 -o page.html", 2).err
