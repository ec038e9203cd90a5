"""Run the manual. A page's python and bash blocks run in order in one empty directory; sh blocks do not run."""

import os
import re
import runpy
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

import cfstat

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*).*\n((?s:.*?))^ *``` *$", re.MULTILINE)
UNEXECUTED_LANGUAGES = {"sh", "text", "json", "r", "html", "jinja", "toml", "pycon"}  # pycon blocks are doctests
RUNNER = """
import subprocess
namespace = {"__name__": "__main__"}
for language, line, code in BLOCKS:
    if language == "python":
        exec(compile("\\n" * line + code, PAGE, "exec"), namespace)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""


def extract_code_blocks(page, *languages):
    """Return each fenced block's language, line number and code, filtered to `languages` if any are given."""
    text = page.read_text(encoding="utf-8")
    code_blocks = [
        (match[1], text.count("\n", 0, match.start(2)), textwrap.dedent(match[2])) for match in FENCE.finditer(text)
    ]
    return [block for block in code_blocks if not languages or block[0] in languages]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python", "bash")], ids=lambda page: page.name
)
def test_page_code_blocks_run(page, tmp_path):
    script = f"PAGE, BLOCKS = {str(page)!r}, {extract_code_blocks(page, 'python', 'bash')!r}{RUNNER}"
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"], "MPLBACKEND": "agg"}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr[-4000:]


def test_every_block_has_known_language():
    known_languages = {"python", "bash", *UNEXECUTED_LANGUAGES}
    assert [
        (page.name, line)
        for page in PAGES
        for language, line, _ in extract_code_blocks(page)
        if language not in known_languages
    ] == []


def test_documented_make_targets_exist():
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    commands = [code for page in PAGES for _, _, code in extract_code_blocks(page, "sh")]
    commands += [code for page in PAGES for code in re.findall(r"`(make [^`]+)`", page.read_text(encoding="utf-8"))]
    for code in commands:
        for target_names in re.findall(r"\bmake((?: +[a-z-]+\b(?!=))+)", re.sub(r"#.*", "", code)):
            assert set(target_names.split()) <= targets, code


def test_api_reference_is_current_and_complete():
    reference = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert sorted(" ".join(reference["TOPICS"].values()).split()) == sorted(cfstat.__all__)
    assert reference["PAGE"].read_text(encoding="utf-8") == reference["page"](), "run python docs/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_api_reference_exclusions_name_existing_members():
    """A renamed internal member would otherwise appear in the reference."""
    exclusions = runpy.run_path(str(ROOT / "docs" / "reference.py"))["INTERNAL"]
    members = [(name, member) for name, text in exclusions.items() for member in text.split()]
    assert [(name, member) for name, member in members if not hasattr(getattr(cfstat, name), member)] == []
