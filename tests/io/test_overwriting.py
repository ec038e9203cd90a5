"""An output replaces only a file of the same kind, and a terminated process leaves no partial output."""

import os
import signal
import subprocess
import sys

import pytest

import cfstat
from cfstat.cli import main
from cfstat.io.writers import write_atomically, write_table

INTERRUPTED_WRITE = """
import os, signal, sys
import openpyxl, pandas as pd
from cfstat.io.writers import write_table

path, signal_name = sys.argv[1:]
send_signal = lambda *_: os.kill(os.getpid(), getattr(signal, signal_name))
save = openpyxl.Workbook.save
os.fsync = send_signal
openpyxl.Workbook.save = lambda *args: (send_signal(), save(*args))
write_table(pd.DataFrame({"id": range(9)}), path)
"""


@pytest.fixture(scope="module")
def trial():
    return cfstat.simulate(cfstat.linear_design(), people=60, horizon=3, seed=0)


@pytest.mark.parametrize(
    ("file_name", "signal_name"), [("a.csv", "SIGTERM"), ("a.xlsx", "SIGTERM"), ("a.csv", "SIGKILL")]
)
def test_signal_during_write_preserves_old_file(tmp_path, file_name, signal_name):
    (tmp_path / file_name).write_text("old")
    command = [sys.executable, "-c", INTERRUPTED_WRITE, tmp_path / file_name, signal_name]
    process = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, check=False)
    assert process.returncode == -getattr(signal, signal_name)
    assert (tmp_path / file_name).read_text() == "old"
    # SIGKILL cannot be handled, so the temporary file remains.
    other_suffixes = [path.suffix for path in tmp_path.iterdir() if path.name != file_name]
    assert other_suffixes == ([".partial"] if signal_name == "SIGKILL" else [])


@pytest.mark.parametrize("handler", [signal.SIG_DFL, print])
def test_signal_handlers_are_restored(tmp_path, handler):
    previous_handler = signal.signal(signal.SIGTERM, handler)
    write_atomically(tmp_path / "a", b"1")
    main(["--version"])
    assert signal.signal(signal.SIGTERM, previous_handler) is handler


@pytest.mark.parametrize("name", ["data.csv", "data.txt", "data", "data.json", "data.html"])
def test_save_replaces_only_saved_policy(trial, tmp_path, name):
    policy, path = cfstat.fit_policy(trial, method="random"), tmp_path / name
    trial.to_csv(path)
    with pytest.raises(cfstat.DataError, match="would replace"):
        cfstat.save(policy, path)
    assert path.read_text() == trial.to_csv()
    path.write_text("")
    for _ in range(2):
        cfstat.save(policy, path)
    with pytest.raises(cfstat.DataError, match="contains a saved fit or policy"):
        write_table(trial, path)


@pytest.mark.parametrize(
    "command",
    [
        "fit train.csv -o data.csv",
        "fit data.csv -o data.csv",
        "fit train.csv -o link.cfstat",
        "audit train.csv -o data.csv",
        "audit train.csv -o a.html --json data.csv",
        "demo -o data.csv",
        "replicate -o data.html",
    ],
)
def test_commands_do_not_replace_table(trial, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    for name in ("train.csv", "data.csv"):
        trial.to_csv(name)
    os.symlink("data.csv", "link.cfstat")
    assert main(command.split()) == 2 and "Choose another name" in capsys.readouterr().err
    assert (tmp_path / "data.csv").read_text() == trial.to_csv() and len(os.listdir()) == 3
