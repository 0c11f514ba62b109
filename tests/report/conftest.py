import shutil

import pytest

from calib.report.files import write_report
from report.examples import example_report


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, or a page. Whatever the test then does must cause no console message, dialog or request."""
    path, trouble, pages = tmp_path / "report.html", [], []

    def open_report(report=None, **screen):
        if isinstance(report, bytes):
            path.write_bytes(report)
        else:
            write_report(report or example_report(), path)
        pages.append(page := browser.new_page(offline=True, **screen))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()
    assert trouble == []
