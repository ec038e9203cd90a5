"""The information that reproduces an audit: its call, the package versions and a hash of the data."""

import hashlib
import platform
from dataclasses import asdict
from importlib.metadata import version
from inspect import signature
from typing import Any

import numpy as np

import cfstat
from cfstat.data import Panel
from cfstat.formula import quote_name
from cfstat.learners.settings import LM, NN, ModelSettings
from cfstat.policies.learning import METHODS
from cfstat.policies.rules import LogitRule
from cfstat.report.protocols import AuditView
from cfstat.transitions import TransitionFit


def get_versions() -> dict[str, str]:
    """Return the versions of cfstat, Python and the libraries that affect a page."""
    libraries = ("numpy", "pandas", "scipy", "plotnine", "matplotlib")
    return {"cfstat": cfstat.__version__, "Python": platform.python_version()} | {
        name: version(name) for name in libraries
    }


def compute_data_hash(panel: Panel) -> str:
    """Return the SHA-256 of the coded rows and labels of `panel`, independent of row order and unused columns."""
    rows = panel.rows
    schema = panel.schema
    digest = hashlib.sha256(repr((schema.levels, schema.actions, schema.states, schema.covariates)).encode())
    observations = (
        getattr(rows.observations, name) for name in ("state", "action", "z", "time", "covariates", "available")
    )
    design = (array for array in (rows.cluster, rows.weights) if array is not None)
    for part in (rows.lengths, rows.recorded_reward, rows.is_terminal, *observations, *design):
        values = np.asarray(part, dtype="<f8")
        digest.update(np.where(np.isnan(values), np.inf, values).tobytes())  # NaN has many bit patterns
    return digest.hexdigest()


def format_audit_call(audit: AuditView) -> str:
    """Return Python source that reproduces `audit` from a table `df`, with an ellipsis for each supplied object."""
    lines = [_format_panel_call(audit.panel)]
    options = {name: _format_literal(value) for name, value in asdict(audit.options).items() if value is not None}
    if isinstance(audit.logged.rule, LogitRule):
        options["behaviour"] = repr(f"~ {audit.logged.rule.model.logits[0].design.formula}")
    if list(audit.policies) == [*METHODS, "logged"] and audit.policies["logged"] is audit.logged:
        policy = audit.policies["fair"]
        arguments = {"model": _format_settings(policy.settings), "transitions": "fit"}
        if policy.transitions is None:
            lines.append("fit = ...  # the preprocessor that was given")
        elif (fit_source := _format_fit_call(policy.transitions, policy.settings, audit.options.seed)) is None:
            del arguments["transitions"]
        else:
            lines.append(fit_source)
    elif list(audit.policies.values()) == [audit.logged] and not audit.panel.has_rewards:
        arguments = {}
    else:
        lines.append(f"policies = {{{', '.join(f'{name!r}: ...' for name in audit.policies)}}}  # as they were given")
        arguments = {"policies": "policies"}
    return "\n".join([*lines, _format_call("audit = cfstat.audit", ["panel"], arguments | options)])


def _format_panel_call(panel: Panel) -> str:
    """Return the source of the call that creates `panel`."""
    schema = panel.schema
    clock = panel.schema.time_index
    roles: dict[str, Any] = {
        "id": schema.id,
        "t": schema.t,
        "z": list(schema.z),
        "state": list(schema.state_names),
        "action": schema.action,
        "reward": schema.reward,
        "timing": schema.timing,
        **({} if schema.is_single_decision else clock.to_panel_arguments()),
        "terminal": schema.terminal,
        "covariates": [variable.name for variable in schema.baseline_covariates],
        "context": list(schema.context),
        "order": {child: list(parents) for child, parents in schema.parents},
        "resolving": list(schema.resolving),
        "allowed": {schema.actions[code]: text for code, text in (*schema.availability, *schema.rules)},
        "na": dict(schema.na),
        "real": dict(schema.real),
    }
    # The other options are kept as they were given.
    roles |= {name: getattr(panel.roles, name, None) for name in signature(Panel).parameters if name not in roles}
    absent = dict.fromkeys([*schema.implied, *["reward"] * (not panel.has_rewards)], "None")
    if schema.terminal is not None and schema.terminal_reward is not None:
        absent["terminal_reward"] = repr(schema.terminal_reward)
    text = _format_call(
        "panel = cfstat.Panel",
        ["df"],
        {name: _format_literal(value) for name, value in roles.items() if value} | absent,
    )
    merged = {old: schema.levels[code] for old, code in schema.merged_levels}
    if len(schema.z) == 1:
        merged = {old[0]: new[0] for old, new in merged.items()}  # type: ignore[misc]
    return f"{text}.merge_levels({merged!r})" if merged else text


def _format_fit_call(fit: TransitionFit, settings: ModelSettings, seed: int) -> str | None:
    """Return the source of the call that creates `fit`, or None if `audit` would create it by default."""
    responses = fit.specification.reported
    formulas = [formula for formula, response in zip(fit.formulas, responses) if not response.is_auto_selected]
    requested_noise = [response.requested_noise for response in responses if response.requested_noise != "auto"]
    initial_formulas = [
        f"{quote_name(response.name)} ~ {response.formula}"
        for response in fit.specification.initial
        if not response.is_auto_selected
    ]
    initial_formulas = [] if fit.schema.is_single_decision else initial_formulas
    arguments = {
        "model": _format_settings(fit.settings),
        "history": repr(fit.history),
        "noise": repr(requested_noise[0] if requested_noise else "auto"),
        "mode": repr(fit.mode),
        "folds": repr(len(fit.models)),
        "initial": repr(initial_formulas or "auto"),
        "seed": _format_literal(fit.seed),
    }
    if kinds := ", ".join(
        f"{response.name!r}: {response.declared_type!r}" for response in responses if response.declared_type
    ):
        arguments["kinds"] = f"{{{kinds}}}"
    is_default = (
        not (requested_noise or kinds) and fit.mode == "single" and len(fit.models) == 1 and not initial_formulas
    )
    is_default &= fit.history == "auto"
    if is_default and not formulas and (fit.settings, fit.seed) == (settings, seed):
        return None
    return _format_call("fit = cfstat.fit_transitions", [repr(formulas or "auto"), "panel"], arguments)


def _format_literal(value: Any) -> str:
    """Return the repr of `value` as a Python scalar: 3, and not np.int64(3)."""
    return repr(value.item() if isinstance(value, np.generic) else value)


def _format_settings(settings: ModelSettings) -> str:
    """Return the source of the `model=` argument for `settings`."""
    if not isinstance(settings, LM | NN):
        return repr(getattr(settings, "estimator", settings))
    return "'lm'" if settings == LM() else "'nn'" if settings == NN() else f"cfstat.{settings!r}"


def _format_call(function: str, positional: list[str], keywords: dict[str, str]) -> str:
    """Return the source of a call to `function`, with its arguments wrapped over lines."""
    lines = [""]
    for argument in (*positional, *(f"{name}={value}" for name, value in keywords.items())):
        if lines[-1] and len(lines[-1]) + len(argument) > 84:
            lines.append("")
        lines[-1] += f" {argument},"
    return "\n".join([f"{function}(", *(f"   {line}" for line in lines), ")"])
