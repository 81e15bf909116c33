import pytest
from playwright.sync_api import expect
from workbench import chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def window():
    """Shared, so that Streamlit's scripts are fetched and compiled once."""
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1280, "height": 1100})


@pytest.fixture
def tab(window, tmp_path):
    yield (page := window.new_page())
    page.screenshot(path=tmp_path / "last.png")
    for each in window.pages:
        each.close()
