"""The page's evidence on personalising, and its gain over the reference."""

import re

from pandas.testing import assert_frame_equal

import cfstat
from cfstat.report.rendering import format_difference


def test_page_shows_effects_and_the_gain_over_the_reference(tmp_path):
    trial = cfstat.simulate(cfstat.linear_design(), people=200, horizon=3, seed=0)
    audit = cfstat.audit(trial, policies=[0], reference=1, draws=10)
    assert_frame_equal(audit.table("effects"), cfstat.estimate_effects("~ state", trial, reference=1, gamma=0.9).tidy())
    audit.to_html(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    gain = audit.comparisons.set_index("comparison").loc["gain over reference"]
    paragraph = re.search(r'<p id="reference-gain">(.*?)</p>', page, re.DOTALL)[1]
    assert f"<b>{format_difference(gain['estimate'], gain['conf_high'] - gain['conf_low'])}</b>" in paragraph
    assert "That is evidence for personalising" in page
