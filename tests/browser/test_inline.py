"""A report in a notebook's cell, in a real browser."""

import pytest

from tests.browser.test_page import browser  # noqa: F401
from tests.unit.documents import write_folder
from tests.unit.report.examples import MARKUP, eventful
from xla_callbacks import load_run

THEMES = {
    "jupyter": ('<body data-jp-theme-light="true">', '<body data-jp-theme-light="false">'),
    "colab": ('<html theme="light">', '<html theme="dark">'),
    "vscode": ('<body class="vscode-light">', '<body class="vscode-dark">'),
}
LOOKS = "element => ['color', 'fontSize', 'margin'].map(name => getComputedStyle(element)[name])"


@pytest.mark.parametrize("notebook", THEMES)
def test_it_follows_the_theme_and_no_style_crosses_its_frame(browser, notebook, tmp_path):  # noqa: F811
    cell, inks = load_run(write_folder(tmp_path, [eventful(MARKUP)]))._repr_html_(), []
    for theme in THEMES[notebook]:
        with browser.new_page(offline=True, color_scheme="null") as page:
            page.set_content(f"<!doctype html>{theme}<style>h1 {{ color: red !important }}</style><h1>Mine</h1><main>")
            before = page.locator("h1").evaluate(LOOKS)
            page.locator("main").evaluate("(output, cell) => output.innerHTML = cell", cell)
            report = page.frame_locator("iframe")
            inks.append(report.locator("h1").evaluate(LOOKS)[0])
            assert page.locator("h1").evaluate(LOOKS) == before and page.locator("main").bounding_box()["height"] < 720
            assert "<script>alert(1)</script>" in report.locator("body").inner_text()
    assert inks == ["rgb(23, 27, 34)", "rgb(231, 234, 240)"]
