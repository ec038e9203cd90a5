"""Tests of the page in headless Chromium, with names and labels that are long or need escaping."""

import base64
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import cfstat
from reports.audits import BROWSER_FLAGS

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="the page is not tested in a browser: no chromium on PATH"),
]

LONG_LABEL = "A_label_of_sixty_characters_with_no_space_at_which_to_break_"
GROUPS = ["<script>alert(1)</script>", "{{ x }}", "$10k-$20k", "[bold]", "少数民族", LONG_LABEL]
ACTIONS = ['"><img src=x onerror=alert(2)>', "$a$ & b"]
TITLE = "</title><script>alert(3)</script> {{ 7 * 7 }}"
NAMES = {"z": "<b>group</b>", "state": "$x$ {% raw %}", "action": "<i>care", "reward": LONG_LABEL}


@pytest.fixture(scope="module")
def audit():
    trial = cfstat.simulate(cfstat.linear_design(), people=240, horizon=3, seed=0)
    trial["z"] = np.array(GROUPS)[trial["z"] * 3 + trial["id"] % 3]
    trial["action"] = trial["action"].map(dict(enumerate(ACTIONS)))
    panel = cfstat.Panel(trial.rename(columns=NAMES), **NAMES)
    policies = {
        name: cfstat.fit_policy(panel, method=method, tolerance=None)
        for name, method in ((LONG_LABEL, "fair"), ("<u>", "full"))
    }
    return cfstat.audit(panel, policies=policies, draws=10)


@pytest.fixture(scope="module")
def browser_session(audit, tmp_path_factory):
    """Yield the page with all details expanded, its request, console and dialog events, and its path."""
    api = pytest.importorskip("playwright.sync_api")
    path = tmp_path_factory.mktemp("browser") / "audit.html"
    events = []
    audit.to_html(path, title=TITLE, people=True)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=BROWSER_FLAGS)
        page = browser.new_page()
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))  # where a blocked request would show
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        yield page, events, path
        browser.close()


def test_page_makes_no_external_request(browser_session):
    page, events, path = browser_session
    assert events == [path.as_uri()]
    assert page.locator("script, iframe, object, [onerror], a:not([href^='#']), img:not([src^='data:'])").count() == 0


def test_every_image_decodes(browser_session):
    widths = browser_session[0].evaluate(
        "Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))"
    )
    assert len(widths) > 20 and min(widths) > 200


@pytest.mark.parametrize(("width", "media"), [(390, "screen"), (1280, "screen"), (680, "print")])
def test_no_element_overflows_viewport(browser_session, width, media):
    page = browser_session[0]
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(media=media)
    # On a phone a wide table scrolls within its own box.
    overflowing = page.evaluate(
        """scrolls => [...document.querySelectorAll('html, body *')]
            .filter(each => !(scrolls && each.closest('.table')) && !each.closest('.gauge'))
            .filter(each => each.getBoundingClientRect().right > innerWidth
                || (each.clientWidth && each.scrollWidth > each.clientWidth + 1))
            .map(each => each.outerHTML.slice(0, 120))""",
        width < 600,
    )
    page.emulate_media(media="screen")
    assert overflowing == []


def test_badges_fit_their_columns_in_any_font(browser_session):
    page = browser_session[0]
    page.set_viewport_size({"width": 1280, "height": 900})
    style = page.add_style_tag(content=".badge { font: bold 1.4rem monospace }")
    overflowing = page.evaluate(
        """[...document.querySelectorAll('.verdicts .badge, .checks .badge')]
            .filter(each => each.getBoundingClientRect().right > each.parentNode.getBoundingClientRect().right + 1)
            .length"""
    )
    style.evaluate("each => each.remove()")
    assert overflowing == 0


def test_labels_are_rendered_literally(browser_session):
    page = browser_session[0]
    assert page.title() == page.inner_text("h1") == TITLE
    assert set(page.locator("#table-data td:first-child").all_inner_texts()) == set(GROUPS)
    assert all(text in page.inner_text("#data") for text in (*ACTIONS, *NAMES.values()))
    source = page.locator("[data-figure=residuals_by_group] img").first.get_attribute("src")
    svg = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
    svg_text = "".join(element.text for element in svg.iter("{http://www.w3.org/2000/svg}text"))
    assert all(group in svg_text for group in GROUPS)


def test_displayed_numbers_equal_tidy_table(browser_session, audit):
    rows = [row.split("\t") for row in browser_session[0].locator("#table-estimates tbody tr").all_inner_texts()]
    for displayed, expected in zip(rows, audit.estimates.itertuples(index=False), strict=True):
        assert displayed[:2] == list(expected[:2])
        for text, value in zip(displayed[2:], expected[2:], strict=True):
            assert float(text.replace("−", "-").replace("–", "nan")) == pytest.approx(value, rel=0.005, nan_ok=True)


def test_collapsed_sections_are_visible_in_print(browser_session):
    page = browser_session[0]
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = false)")
    visibility_script = "document.querySelector('#table-comparisons').checkVisibility()"
    on_screen = page.evaluate(visibility_script)
    page.emulate_media(media="print")
    in_print = page.evaluate(visibility_script)
    page.emulate_media(media="screen")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert (on_screen, in_print) == (False, True)
