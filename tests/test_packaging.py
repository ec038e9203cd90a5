"""Declared dependencies, lazy re-exports and the use of other libraries' private names."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SYNTAX_TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in ROOT.glob("cfstat/**/*.py")}
DISTRIBUTION_NAMES = {"sklearn": "scikit-learn", "distributed": "dask"}


def list_imported_modules(tree):
    modules = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    return modules + [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [extra for name, extra in project["optional-dependencies"].items() if name not in ("dev", "docs")]
    declared = {re.match(r"[\w-]+", line)[0] for lines in (project["dependencies"], *extras) for line in lines}
    packages = {module.partition(".")[0] for tree in SYNTAX_TREES.values() for module in list_imported_modules(tree)}
    imported = {DISTRIBUTION_NAMES.get(name, name) for name in packages - sys.stdlib_module_names - {"cfstat"}}
    assert imported - declared == set()


def test_only_the_r_parser_imports_private_modules():
    importers = [path for path, tree in SYNTAX_TREES.items() if "._" in " ".join(list_imported_modules(tree))]
    assert [Path(path).name for path in importers] == ["r_parser.py"]


def test_public_names_resolve_without_scikit_learn():
    script = """
import sys
import cfstat
assert cfstat.tuning.__name__ == "cfstat.tuning"
assert cfstat.preprocessor.Preprocessor is cfstat.Preprocessor and cfstat.evaluation.__name__ == "cfstat.evaluation"
from cfstat import *
assert callable(audit) and "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
