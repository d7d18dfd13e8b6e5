"""report.html in a real browser."""

import shutil

import pytest

from tests.unit.documents import finding, merged, summary, typed
from tests.unit.report.examples import MARKUP, analysis, eventful, pod, sick
from xla_callbacks.report.page import render_page

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DOCUMENTS = {
    "healthy": lambda folder: summary(),
    "sick": lambda folder: sick(),
    "no steps": lambda folder: summary([]),
    "markup": lambda folder: eventful(MARKUP + "x" * 300),
    "pod": lambda folder: merged([pod(folder, 16, slow=5, missing=(9,))]),
    "trace": lambda folder: analysis(finding("collective_bound")),
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=FLAGS) as opened:
        yield opened


@pytest.mark.parametrize("name", DOCUMENTS)
def test_the_page_is_quiet_self_contained_and_fits_a_phone(browser, name, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(render_page(typed(DOCUMENTS[name](tmp_path)), "runs/a"), encoding="utf-8")
    requests, complaints = [], []
    with browser.new_page(viewport={"width": 360, "height": 700}, offline=True, color_scheme="light") as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")

        assert page.locator("h1").is_visible() and page.locator("script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light
    assert (requests, complaints) == ([file.as_uri()], [])
