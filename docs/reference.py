"""Write api.md, beside this file, from the docstrings of the public names: ``python docs/reference.py``."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import cfstat

PAGE = Path(__file__).with_name("api.md")
TOPICS = {
    "Data": "Panel read_panel read_table",
    "Transitions": "fit_transitions TransitionFit check_transitions LM NN Learner",
    "Policies": "fit_policy frontier Frontier fit_behaviour Policy History save load",
    "Audits": "audit Audit cf_metric policy_value value_difference Estimate Fairness Disagreement Value bias_at",
    "Effects": "estimate_effects Effects",
    "Monitoring": "monitor Monitoring",
    "Simulation": "Environment simulate linear_design root_design clinic_design spread_design bent_design "
    "discrete_design trait_design measurement_error_design delay_design jump_design combined_design "
    "simulation_study replicate",
    "Arrays": "Preprocessor SequentialPreprocessor evaluate_reward_through_simulation "
    "evaluate_fairness_through_simulation",
    "Errors": "DataError FormulaError CfstatWarning",
}
# Members that exchange encoded arrays between the package's layers. They are omitted, and may change.
INTERNAL = {
    "Panel": "schema rows position propensity roles keys reject_rows",
    "TransitionFit": "compute_worlds compute_residuals coefficients without_rows decode_state",
    "Policy": "compute_probabilities advance advance_rule_inputs from_training_data needs_history "
    "needs_actions identity with_action_shares compute_rule_inputs q_function",
    "Learner": "splits",
    "NN": "splits",
    "Audit": "evaluation_model action_diagnostics evaluation_residuals policy_residuals behaviour_audit executor",
    "Environment": "schema run_policy simulate_worlds",
}
CLASSES_WITHOUT_PUBLIC_CONSTRUCTOR = {
    "TransitionFit",
    "Policy",
    "History",
    "Audit",
    "Effects",
    "Estimate",
    "Fairness",
    "Disagreement",
    "Value",
    "Preprocessor",
    "Monitoring",
}


def format_signature(name: str, target: Any) -> str:
    if not callable(target) or name in CLASSES_WITHOUT_PUBLIC_CONSTRUCTOR or name in TOPICS["Errors"].split():
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(target).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def convert_docstring(docstring: str) -> Iterator[str]:
    """Yield the Markdown paragraphs of a NumPy-style `docstring`."""
    introduction, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring.replace("``", "`"), flags=re.MULTILINE)
    yield introduction.strip()
    for title, body in zip(sections[::2], sections[1::2]):
        yield f"*{title}*"
        if title == "Examples":
            yield f"```pycon\n{body.strip()}\n```"
            continue
        items = []
        for head, text in re.findall(r"^(\S.*)\n?((?: +.*\n?)*)", body, flags=re.MULTILINE):
            name, _, type_name = head.partition(" : ")
            description = " ".join(textwrap.dedent(text).split())
            items.append(
                f"- `{name}`" + (f" ({type_name})" if type_name else "") + (f": {description}" if description else "")
            )
        yield "\n".join(items)


def render_entry(name: str, target: Any, depth: int) -> Iterator[str]:
    """Yield the paragraphs for `target` and its documented public members, under a heading of level `depth`."""
    yield f"{'#' * depth} {name}"
    if (signature := format_signature(name, target)) != name:
        yield f"`{signature}`"
    yield from convert_docstring(inspect.cleandoc(target.__doc__ or inspect.getdoc(target) or ""))
    for member, value in vars(target).items() if inspect.isclass(target) else ():
        is_public = not member.startswith("_") and member not in INTERNAL.get(name, "").split()
        is_method_or_property = inspect.isfunction(value) or isinstance(value, property | cached_property)
        if is_public and is_method_or_property and inspect.getdoc(value):
            yield from render_entry(f"{name}.{member}", value, depth + 1)


def page() -> str:
    rows = [f"| [{topic}](#{topic.lower()}) | `{names.replace(' ', '`, `')}` |" for topic, names in TOPICS.items()]
    parts = [
        "# API reference",
        "Written from the docstrings by `python docs/reference.py`. The tests run the examples.",
        "\n".join(["| Topic | Names |", "|---|---|", *rows]),
    ]
    for topic, names in TOPICS.items():
        parts.append(f"## {topic}")
        for name in names.split():
            parts += render_entry(name, getattr(cfstat, name), 3)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
