import csv
import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from ci_lib.model.errors import UsageError
from ci_lib.model.hardware.versions import agrees, check_range, satisfies, sort_key, spell

SHARED = os.environ.get("CI_LIB_SHARED")
needs_shared = pytest.mark.skipif(not SHARED, reason="CI_LIB_SHARED is not set")
law = settings(derandomize=True, database=None, deadline=None, max_examples=100)

small = st.integers(0, 11)
cann_versions = st.builds(
    "{}.{}.{}{}{}{}".format,
    st.integers(8, 10),
    st.integers(0, 2),
    st.sampled_from(["", "RC", "T"]),
    small,
    st.sampled_from(["", ".1"]),
    st.sampled_from(["", ".alpha001", ".alpha010", ".beta1", "-beta.2", "-rc.1"]),
)
wheel_versions = st.builds(
    "2.{}.{}{}{}{}".format,
    st.sampled_from([1, 10]),
    st.integers(0, 1),
    st.sampled_from(["", "a0", "b1", "rc1", "rc2"]),
    st.sampled_from(["", ".post0", ".post2", ".post10"]),
    st.sampled_from(["", ".dev0", ".dev20250724"]),
)


def assert_ascending(component, chain):
    keys = [sort_key(component, text) for text in chain]
    assert keys == sorted(set(keys))


def test_cann_sorts_in_release_order():
    chain = (
        "6.3.RC3 6.3.RC3.1 8.0.T63 8.0.RC3 8.0.0 8.1.RC1.alpha001 8.1.RC1.beta1 8.1.rc1 8.5.0.alpha002 8.5.0"
    )
    assert_ascending("cann", [*chain.split(), "8.10.0", "9.0.0-beta.1", "9.0.0-rc.1", "9.0.0", "10.0.0"])


@pytest.mark.parametrize(
    ("component", "text", "spelled"),
    [
        ("cann", "8.2.rc1", "8.2.RC1"),
        ("cann", " 8.3.rc1.ALPHA002", "8.3.RC1.alpha002"),
        ("cann", "9.0.0-RC.1", "9.0.0-rc.1"),
        ("cann.hccl", "9.1.t6", "9.1.T6"),
        ("cann", "8.0", "8.0"),
        ("torch", "2.10", "2.10"),
        ("torch_npu", "2.13.0RC1", "2.13.0rc1"),
    ],
)
def test_spelling(component, text, spelled):
    assert spell(component, text) == spelled


@pytest.mark.parametrize(
    ("component", "wanted", "inside", "outside"),
    [
        ("cann", ">=8.3.RC1,<9", "8.3.RC1 8.3.0 8.5.2", "8.3.RC1.alpha003 9.0.0-beta.1 9.0.0"),
        ("cann", ">=8.3", "8.3.RC1.alpha001 8.3.RC1", "8.2.RC2"),
        ("cann", ">=8.3.0", "8.5.0", "8.3.RC2"),
        ("cann", "8.3.rc1", "8.3.RC1", "8.3.RC2 8.3.RC1.alpha001"),
        ("cann", "==8.3.RC1.*", "8.3.RC1 8.3.RC1.alpha001", "8.3.RC2 8.3.1"),
        ("torch", "==2.7.*", "2.7.0a0+git1 2.7.1+cpu", "2.70.0 2.8.0"),
        ("torch", ">= 2.3.1 , != 2.4", "2.3.1 2.10.0", "2.3.0 2.4.1 unknown"),
        ("torch", "<=2.3.1", "2.3.1.post100", "2.4.0"),
        ("torch_npu", ">2.7.1", "2.7.1.post2", "2.7.1+git4c901a4 2.7.1.dev20250724"),
        ("python", "<=3.11", "3.9.1 3.11.7", "3.12.0rc1"),
        ("python", ">3.11", "3.12.0", "3.11.7"),
    ],
)
def test_ranges(component, wanted, inside, outside):
    found = f"{inside} {outside}".split()
    assert [text for text in found if satisfies(component, text, wanted)] == inside.split()


def test_a_bound_inside_a_line_does_not_exclude_the_line():
    assert satisfies("torch", "2.10", ">=2.10.1")
    assert not satisfies("torch", "2.10", ">=2.11.1")


@pytest.mark.parametrize(
    ("component", "claimed", "found", "expected"),
    [
        ("python", "3.11", "3.11.7", True),
        ("python", "3.1", "3.11.7", False),
        ("torch", "2.10", "2.10.0+cpu", True),
        ("torch", "2.10", "2.1.0", False),
        ("torch", "2.3.1", "2.3.1.post100", True),
        ("torch_npu", "2.7.1", "2.7.1.post2", False),
        ("cann", "9.0.0-beta.1", "9.0.0.beta1", True),
        ("cann", "8.2.RC1", "8.2.RC1.alpha003", False),
        ("cann", "8.2.RC1", "not known", False),
    ],
)
def test_claims(component, claimed, found, expected):
    assert agrees(component, claimed, found) is expected


@pytest.mark.parametrize(
    "wanted", ["", "latest", ">=8.3.RCx", "=>8.1", "~=8.1", ">=8.1,", ">=8.1 <9", "8.*.1"]
)
def test_a_malformed_range_is_named_with_an_example(wanted):
    with pytest.raises(UsageError, match=re.escape(repr(wanted)) + r".*like '>=8\.3\.RC1,<9'"):
        check_range("cann", wanted)


@law
@given(cann_versions)
def test_spelling_survives_lower_case(text):
    assert spell("cann", text.lower()) == text
    assert agrees("cann", text.lower(), text)


@law
@given(cann_versions, cann_versions)
def test_exactly_one_of_below_equal_above(one, other):
    below, equal, above = (satisfies("cann", one, sign + other) for sign in ("<", "==", ">"))
    assert below + equal + above == 1
    assert below == satisfies("cann", other, ">" + one) == (not satisfies("cann", one, ">=" + other))


@law
@given(st.lists(wheel_versions, min_size=2, unique=True))
def test_wheels_sort_as_pip_sorts_them(versions):
    assert_ascending("torch_npu", sorted(versions, key=Version))


@law
@given(st.sampled_from(["cann", "torch"]), st.text("0123456789.,*<>=!RCTa-+ \n\u0663"))
def test_any_text_is_a_range_or_a_usage_error(component, text):
    try:
        check_range(component, text)
    except UsageError:
        return
    assert satisfies(component, "8.0.0", text) in (True, False)


@needs_shared
def test_order_matches_the_fact_sheet():
    sheet = Path(SHARED, "facts/ascend.md").read_text()
    rows = re.findall(r"^\| (\S+) \| (\S+) \| (True|False|error) \| (?:True|False|raises) \|", sheet, re.M)
    assert len(rows) > 55
    for installed, required, expected in rows:
        if expected == "error":
            with pytest.raises(UsageError):
                satisfies("cann", installed, ">=" + required)
        else:
            assert str(satisfies("cann", installed, ">=" + required)) == expected, (installed, required)
    chain = re.search(r"sort tests: (.*?)\. Where", sheet, re.S)[1].replace(",", " ").split()
    assert len(chain) == 30
    assert_ascending("cann", chain)


@needs_shared
def test_torch_npu_differs_only_on_the_alphas_of_an_rc_and_on_8_0():
    with open(Path(SHARED, "data/cann-oracle.csv")) as file:
        rows = list(csv.reader(file))[1:]
    assert len(rows) > 300
    for installed, required, theirs in rows:
        if theirs != str(satisfies("cann", installed, ">=" + required)):
            pair = sorted((installed, required))
            assert required.startswith("8.0.") or pair[1].startswith(pair[0] + ".alpha"), pair
