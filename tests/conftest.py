"""Session-scoped fixtures that the contract suites share."""

import pytest

import cfstat
from tests.contracts import POLICY_FACTORIES, make_contract_panel


@pytest.fixture(scope="session")
def contract_panel():
    """Return the training panel of the contract suites."""
    return make_contract_panel()


@pytest.fixture(scope="session")
def contract_policies(contract_panel):
    """Return a dict with one policy of each kind in POLICY_FACTORIES, fitted on `contract_panel`."""
    transitions = cfstat.fit_transitions("auto", contract_panel)
    return {kind: fit(contract_panel, transitions) for kind, fit in POLICY_FACTORIES.items()}
