"""The page after a few nights, in Chromium, as its reader uses it."""

import pytest

from ci_lib.cli import main
from ci_lib.model.results.records import Outcome, Verdict
from tests.reports.nights import failed, opened, passed, skipped, timed, write_job

OLD, NEW = "cann8.5.0-torch2.9.0", "cann9.0.0-torch2.9.0"


def write_nights(base):
    for night in range(4):
        folder, is_last = base / str(night), night == 3
        for cann in ("8.5.0", "8.5.1", "9.0.0"):
            for torch in ("2.7.1", "2.9.0"):
                is_new = is_last and cann == "9.0.0"
                verdicts = [
                    failed("t.py::test_old"),
                    (failed if is_new or cann == "8.5.0" else passed)("t.py::test_sum"),
                    (failed if cann == "8.5.0" and not is_last else passed)("t.py::test_mended"),
                    *(failed("t.py::test_flaky", "OSError: busy"), passed("t.py::test_flaky", attempt=2)),
                    *(timed(f"t.py::test_speed{n}", 1 + is_last * (n == 59), 1) for n in range(60)),
                ]
                write_job(folder, verdicts, {"cann": cann, "torch": torch}, str(night), commit=f"c{night}")
        write_job(folder, [skipped("wide")], run=str(night), suite="wide")
        for cann in ("8.5.0", "9.0.0"):
            done = [Verdict("k.py::test_k", Outcome.PASSED)]
            write_job(folder, done, {"cann": cann}, str(night), "killed", is_finished=cann == "8.5.0")
        main(["report", str(folder), "--out", str(base), "--previous", str(base / "report.json")])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    base = tmp_path_factory.mktemp("nights")
    write_nights(base)
    with opened() as launched:
        yield launched, (base / "report.html").as_uri()


@pytest.fixture
def page(browser):
    page, errors = browser[0].new_page(), []
    page.on("pageerror", errors.append)
    page.goto(browser[1])
    yield page
    page.close()
    assert not errors


def open_cells(page):
    return page.locator(".outcome[open] > summary b").all_inner_texts()


def test_a_reload_shows_the_failure_that_was_open(page):
    page.click(".test > summary:has-text('test_sum')")
    page.click(f".outcome > summary:has-text('{NEW}')")
    page.reload()
    assert open_cells(page) == [NEW]


def test_a_search_finds_a_passing_test_whatever_the_filters(page):
    page.fill("[name=text]", "test_speed42 ")
    assert page.inner_text("#about") == "1 test with this name, outside the filters"


def test_a_filter_keeps_the_chosen_test(page):
    page.click("#causes a:has-text('test_sum')")
    page.wait_for_selector("#chosen")
    page.select_option("[name=cell]", OLD)
    assert page.locator(".test").count() == 1
    page.click("#chosen")
    assert page.locator(".test").count() > 1


def test_a_new_failure_among_old_ones_is_marked_and_opens_with_the_focus(page):
    cause = page.inner_text("#causes .cause")
    assert "new in 1 test" in cause
    assert "commit c3 (1 run)" in cause
    page.click("#new a")
    page.wait_for_selector(".outcome[open] > summary:focus")
    assert open_cells(page) == ["cann9.0.0-torch2.7.1"]
    page.click(".command:has-text('ci-lib bisect --good c2 --bad c3') button")
    assert page.locator("button:has-text('Copied')").count() == 1


def test_the_slowest_timing_comes_first_with_its_history(page):
    first = page.locator("#performance .card").first
    assert "test_speed59" in first.inner_text()
    assert first.locator(".slower polyline").first.get_attribute("points").count(",") == 4


def test_each_finding_says_what_it_is(page):
    killed = page.inner_text("#causes .cause:has-text('was killed')")
    assert ("no result" in killed, "passes in" in killed) == (True, False)
    assert "incomplete" in page.inner_text("#matrix .card:has-text('killed')")
    assert OLD in page.inner_text("#fixed")
    page.select_option("[name=show]", "nowhere")
    assert "wide ran no test: needs 16 devices" in page.inner_text("#rows")
    page.select_option("[name=show]", "flaky")
    assert "passed on a retry; the attempt before it failed" in page.inner_text("#rows")


def test_on_a_phone_nothing_is_cut_off_and_the_causes_come_first(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("#causes").bounding_box()["y"] < 400
    page.click("#new a")
    page.wait_for_selector(".command")
    cut = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
    assert page.eval_on_selector_all("html, #matrix .scroll, .command pre", cut) == 0
