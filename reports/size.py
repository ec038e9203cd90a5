"""Print the line and tuning-literal counts of the numerical core. Usage: python reports/size.py [CHECKOUT].

A tuning literal is any number other than 0, 1, 2 and tolerances below 1e-6, unless it only formats a message.
"""

import ast
import sys
from pathlib import Path

CORE_PATHS = ("learners", "transitions", "policies", "optimization", "tuning.py")
# Model checks and their figures count as diagnostics, whichever package contains them.
EXCLUDED_DIRECTORIES = ("checks",)


def count_tuning_literals(node: ast.AST) -> int:
    if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "format_list"):
        return 0
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return node.value not in (0, 1, 2) and node.value > 1e-6
    return sum(map(count_tuning_literals, ast.iter_child_nodes(node)))


if __name__ == "__main__":
    package = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1]) / "cfstat"
    files = [
        file
        for file in sorted(package.rglob("*.py"))
        if file.relative_to(package).parts[0] in CORE_PATHS and file.parent.name not in EXCLUDED_DIRECTORIES
    ]
    counts = [
        (len(text.splitlines()), count_tuning_literals(ast.parse(text)))
        for text in (file.read_text() for file in files)
    ]
    for file, (lines, count) in zip(files, counts):
        print(f"{lines:5} {count:4}  {file.relative_to(package)}")
    print("{:5} {:4}  in all".format(*map(sum, zip(*counts))))
