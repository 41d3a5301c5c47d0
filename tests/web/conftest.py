import pytest

from tests.web.serving import IS_INSTALLED, web_page


@pytest.fixture(scope="session")
def web():
    if not IS_INSTALLED:
        pytest.skip("the browser tests need Chromium and transformers.js; run .ci/browser")
    with web_page() as page:
        yield page
