"""After twelve nights of 18 cells, the report tells its reader what has changed. The page is tried in Chromium."""

import json
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.reports.lab import COMMITS, write_nights
from tests.reports.nights import chromium
from tests.support import PATIENCE

pytestmark = pytest.mark.slow

PHONE = {"width": 320, "height": 568}
OLD, SPREAD = "A2-cann8.5.0-torch2.10.0", "A3-cann9.0.0-torch2.9.0"
SPREADING_SINCE = (
    f"failing in 6 cells since 2026-09-25, commit {COMMITS[4][:12]} (8 runs); "
    f"in 1 cell since 2026-10-02, commit {COMMITS[11][:12]} (1 run)"
)
SLOWER_SINCE = f"slower since 2026-09-30, commit {COMMITS[9][:12]} (3 runs)"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return write_nights(tmp_path_factory.mktemp("nights"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Open an address in a new tab, as someone does who was sent a link."""
    context, errors = browser.new_context(), []
    context.set_default_timeout(PATIENCE * 1000)

    def visit(address, size=None):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        if size:
            page.set_viewport_size(size)
        page.goto(address)
        return page

    yield visit
    context.close()
    assert not errors


@pytest.fixture
def page(visit, out):
    return visit((out / "report.html").as_uri())


def follow(page, link):
    """Press Enter on a link, and wait until the list has the focus."""
    page.press(link, "Enter")
    page.wait_for_selector("#tests :focus")


def listed(page):
    return page.locator(".test > summary > .code").all_inner_texts()


def what_is_open(page):
    tests = page.locator(".test[open] > summary > .code").all_inner_texts()
    return tests + page.locator(".test[open] .outcome[open] > summary b").all_inner_texts()


def is_on_screen(page, selector):
    """Say whether all of it is there, and no other element covers its first line."""
    return page.eval_on_selector(
        selector,
        """element => {
            const box = element.getBoundingClientRect();
            const isInside = box.top >= 0 && box.bottom <= innerHeight;
            return isInside && element.contains(document.elementFromPoint(box.left + 8, box.top + 8));
        }""",
    )


def test_the_worst_timing_of_any_suite_leads_and_says_since_when(page):
    worst = page.inner_text("#slower li")
    assert "test_all_gather" in worst
    assert "9 cells" in worst
    assert SLOWER_SINCE in worst
    cards = page.locator("#performance .card:visible")
    assert cards.locator("h3 a").all_inner_texts() == ["test_all_gather", "test_send"]
    assert cards.first.locator(".slower polyline").first.get_attribute("points").count(",") == 12
    page.click("#performance summary:has-text('2 timings with no clear change')")
    assert cards.count() == 4

    page.select_option("[name=show]", "slower")
    assert listed(page) == ["test_latency.py::test_all_gather", "test_comm.py::test_send"]
    page.click(".test > summary")
    assert SLOWER_SINCE in page.inner_text(".test[open]")


def test_each_cause_says_since_when_and_has_one_bisect_command_or_a_reason(page):
    new, spreading, old, killed, _ = (card.text_content() for card in page.locator("#causes .cause").all())
    assert f"--good {COMMITS[10]} --bad {COMMITS[11]}" in new
    assert "1 of 7 new" in spreading
    assert SPREADING_SINCE in spreading
    assert f"--good {COMMITS[3]} --bad {COMMITS[4]}" in spreading
    assert spreading.count("ci-lib bisect") == 1
    assert "No bisect command: no earlier pass is known" in old
    assert "No bisect command: the job or the machine failed" in killed
    assert "no result" in killed
    assert "passes in" not in killed


def test_the_summary_and_the_data_say_the_same(out):
    summary, data = (out / "report.md").read_text(), json.loads((out / "report.json").read_text())
    for text in (SPREADING_SINCE, SLOWER_SINCE, "2 timings with no clear change", "No bisect command"):
        assert text in summary
    assert "test_broadcast" not in summary
    assert summary.count("ci-lib bisect") == len(data["bisect"]) == 2
    assert [cause["bisect"] for cause in data["causes"][:2]] == [entry["command"] for entry in data["bisect"]]
    assert data["causes"][1]["tests"][0]["since"] == SPREADING_SINCE
    assert data["slower"][0]["since"] == SLOWER_SINCE
    assert sum(job["incomplete"] for suite in data["suites"] for job in suite["jobs"]) == 1


def test_a_killed_job_that_also_has_a_failure_looks_unfinished(page):
    [tile] = page.locator("#matrix .incomplete").all_inner_texts()
    assert tile.split() == ["✕", "1", "failed", "!", "incomplete"]


def test_tonights_failures_lead_the_list_and_the_search_is_at_hand(page):
    assert sorted(listed(page)[:2]) == [
        "test_comm.py::test_all_to_all",
        "test_comm.py::test_reduce_scatter[bfloat16]",
    ]
    assert is_on_screen(page, "[name=text]")
    page.type("[name=text]", "broadcast ")
    assert page.inner_text("#about") == "1 test with this name, outside the filters"
    assert is_on_screen(page, "[name=text]")
    assert is_on_screen(page, ".test > summary")


def test_a_copied_address_opens_what_is_on_screen(page, visit):
    colleague = visit("about:blank")

    def click(selector, text):
        """Return what the address then shows in another tab."""
        page.click(f"{selector} > summary:has-text('{text}') >> visible=true")
        colleague.goto("about:blank")
        colleague.goto(page.url)
        return what_is_open(colleague)

    spreading, new = "test_comm.py::test_all_to_all", "test_comm.py::test_reduce_scatter[bfloat16]"
    assert click(".test", "test_all_to_all") == what_is_open(page) == [spreading, SPREAD]
    assert click(".outcome", OLD) == [spreading, OLD]
    assert click(".outcome", OLD) == what_is_open(page) == [spreading, SPREAD]
    assert click(".test", "test_reduce_scatter")[0] == new
    assert click(".test", "test_reduce_scatter") == what_is_open(page) == [spreading, SPREAD]
    assert click(".outcome", SPREAD) == what_is_open(page) == [spreading]
    assert click(".test", "test_all_to_all") == what_is_open(page) == []

    follow(page, "#causes a:has-text('test_all_to_all')")  # a single row opens by itself
    assert click(".test", "test_all_to_all") == what_is_open(page) == []


def test_the_status_line_and_the_chip_follow_the_list(page):
    def state():
        return page.inner_text("#about").split(" · ")[0], page.locator("#chosen:visible").all_inner_texts()

    follow(page, "#causes a:has-text('and 102 more')")
    assert state() == ("100 of 105 tests", ["✕ Only NotImplementedError: no kernel"])
    page.select_option("[name=suite]", "latency")
    assert state() == ("3 tests", [])

    follow(page, "#causes a:has-text('test_all_to_all')")
    page.select_option("[name=cell]", OLD)
    assert state() == ("1 test", ["✕ Only test_comm.py::test_all_to_all"])
    assert "cann 8.5.0" in page.inner_text("#about")
    page.fill("[name=text]", "test_broadcast")
    assert state() == ("1 test", [])
    page.select_option("[name=suite]", "collectives")
    assert page.inner_text("#about") == "1 test with this name, outside the filters"

    follow(page, "#causes a:has-text('test_reduce_scatter')")
    page.click("#chosen")
    assert page.is_hidden("#chosen")
    assert len(listed(page)) > 1


def test_a_link_moves_the_focus_and_back_returns_it(page):
    follow(page, "#new a:has-text('test_all_to_all')")
    assert SPREAD in page.inner_text(".outcome[open] > summary:focus")
    page.go_back()
    page.wait_for_selector("#new a:has-text('test_all_to_all'):focus")


def test_the_copy_button_resets(page):
    page.clock.install()
    page.click("summary:has-text('Find the commit')")
    button = page.locator(".bisect[open] button")
    button.click()
    assert button.inner_text() == "Copied"
    page.clock.run_for(5000)
    assert button.inner_text() == "Copy"


def test_a_logs_path_starts_from_the_reports_folder(page, out):
    follow(page, "#new a:has-text('test_all_to_all')")
    link = page.locator(".outcome[open] a")
    assert SPREAD in (out / link.inner_text()).read_text()
    assert SPREAD in Path(unquote(urlsplit(link.evaluate("link => link.href")).path)).read_text()


def test_each_finding_says_what_it_is(page):
    assert "test_barrier" in page.inner_text("#fixed")
    page.select_option("[name=show]", "nowhere")
    assert "wide ran no test: needs 16 devices" in page.inner_text("#rows")
    page.select_option("[name=show]", "flaky")
    assert "passed on a retry; the attempt before it failed" in page.inner_text("#rows")


def test_on_a_small_phone_nothing_is_cut_off_and_links_land_on_screen(visit, out):
    page = visit((out / "report.html").as_uri(), PHONE)
    assert is_on_screen(page, "#causes h3")
    follow(page, "#new a:has-text('test_all_to_all')")  # to the last of seven failing cells
    assert is_on_screen(page, ".test[open] > summary")
    assert is_on_screen(page, ".outcome[open] > summary")
    too_wide = "all => all.filter(element => element.scrollWidth > element.clientWidth).length"
    assert page.eval_on_selector_all("html, #matrix .scroll, #rows .command pre", too_wide) == 0

    page.click("#chosen")
    page.click(".test > summary:has-text('test_all_to_all')")
    assert is_on_screen(visit(page.url, PHONE), ".outcome[open] > summary")


def test_where_and_how_fast_a_training_run_parted(visit, out):
    page = visit((out / "report.html").as_uri(), PHONE)
    [chart] = page.locator("#training .chart:visible").all()
    assert chart.get_attribute("aria-label") == (
        "Parts from 1 rank at step 7, in layers.3.norm.weight. "
        "The line follows the tensor that is furthest beyond its noise in each step: "
        "3.0e-3 against 7.8e-6 at step 7, and 9.1e-2 at step 20."
    )
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    follow(page, "#training h3 a:visible")
    assert page.locator(".outcome[open] .chart .mark").text_content() == "step 7"


def test_more_memory_leads_to_the_test_and_its_rank(page):
    follow(page, "nav a:has-text('more memory')")
    assert listed(page) == ["test_train.py::test_fsdp"]
    since = f"higher since 2026-10-01, commit {COMMITS[10][:12]}"
    note = f"rank 1 on the device is 1,400 MiB, against 900 MiB before; {since}"
    assert note in page.inner_text(".test[open]")
