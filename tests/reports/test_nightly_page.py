"""The page of a single night works in Chromium."""

import pytest

from ci_lib.cli import main
from tests.reports.nights import chromium, failed, passed, timed, write_job
from tests.support import PATIENCE

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- {{ 7*7 }} &amp;"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    base = tmp_path_factory.mktemp("night")
    for cann in ("8.5.0", "9.0.0"):
        for torch in ("2.7.1", "2.9.0"):
            verdicts = [passed(f"t.py::test_{number}") for number in range(250)]
            verdicts.append((failed if cann == "9.0.0" else passed)("t.py::test_sum"))
            verdicts.append(timed("t.py::test_speed", 0.0012, 0.001))
            write_job(base, verdicts, {"cann": cann, "torch": torch})
    write_job(base, [failed(f"t.py::test[{MARKUP}]", MARKUP, MARKUP)], {"M": MARKUP}, suite="<u>odd")
    assert main(["report", str(base)]) == 1

    with chromium() as launched:
        yield launched, (base / "report.html").as_uri()


@pytest.fixture
def page(browser):
    launched, address = browser
    page, seen = launched.new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", lambda error: seen.append(str(error)))
    page.on("console", lambda message: seen.append(message.text))
    page.on("request", lambda request: seen.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert seen == [address]  # no error, and nothing fetched


def test_from_a_cell_to_a_test_to_each_ranks_traceback_and_log(page):
    assert "fails in both cells with cann 9.0.0, passes in the other 2" in page.text_content("#causes")
    assert [
        text.split() for text in page.locator("#matrix .card").first.locator(".cell").all_inner_texts()
    ] == [
        *[["✓", "252"]] * 2,
        *[["✕", "1", "failed"]] * 2,
    ]
    assert page.locator("#performance .cell").first.inner_text().split() == ["1.2", "ms", "+20%", "slower"]
    page.click("a.cell[title^='unit [cann9.0.0-torch2.9.0]']")
    page.wait_for_selector("#about:has-text('torch 2.9.0')")
    shown = page.inner_text("#rows")
    assert all(
        text in shown for text in ("test_sum", "E   RuntimeError: boom", "last words", "logs/rank1.log")
    )
    assert "rank 0 spoke" not in shown
    page.click(".rank > summary:has-text('rank 0')")
    page.wait_for_selector("pre:has-text('rank 0 spoke')")


def test_filtering_and_paging(page):
    rows = page.locator(".test")
    assert rows.count() == 2  # the failures
    page.select_option("[name=show]", "all")
    assert (rows.count(), page.inner_text("#about")) == (100, "100 of 253 tests")
    page.click("#more")
    page.click("#more")
    assert (rows.count(), page.inner_text("#about"), page.is_hidden("#more")) == (253, "253 tests", True)
    page.fill("[name=text]", "TEST_24")
    assert rows.count() == 11
    page.fill("[name=text]", "boom")
    assert rows.count() == 1
    page.select_option("[name=cell]", "cann8.5.0-torch2.9.0")
    assert rows.count() == 0


def test_markup_stays_text(page):
    page.click("#causes a:has-text('onerror')")
    page.wait_for_selector("#about:has-text('onerror')")
    assert page.locator("#rows pre").nth(1).text_content() == MARKUP
    assert page.text_content(".test .code") == f"t.py::test[{MARKUP}]"
    assert MARKUP in page.text_content("#causes")
    assert (page.locator("img, u").count(), page.title()) == (0, "Test report: Failed")


def test_light_dark_and_narrow(page):
    def background(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert background("light") != background("dark")
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
