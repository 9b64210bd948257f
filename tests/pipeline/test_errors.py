"""Every slip is reported with its file, its line and a remedy."""

from pathlib import Path

import pytest

from ci_lib.model.errors import UsageError
from ci_lib.pipeline import load

HEAD = "version: 1\nsuites:\n  unit:\n    tests: tests\n"  # what follows is on line 5
FLOW = "workflows:\n  w:\n    stages:\n      a:\n"  # and after this, on line 9

SLIPS = {
    "    timout: 5m": (5, "Did you mean 'timeout'?"),
    "    backend: hcl": (5, "Did you mean 'hccl'?"),
    "    ranks: 257": (5, "from 1 to 256"),
    "    ranks: [2, 4]": (5, "found a list"),
    "    timeout: soon": (5, "like 90, 90s"),
    "    cold: maybe": (5, "true or false"),
    "    command: ls": (5, "rule each other out"),
    "    tests: tests": (5, "already on line 4"),
    "    requires:\n      can: 8.5.0": (6, "Did you mean 'cann'?"),
    "    requires:\n      cann: '>=latest'": (6, "not a range"),
    "    requires:\n      cann: >=8.5.0": (6, 'Quote it: ">=8.5.0"'),
    "    requires:\n      cann: >8.5.0": (6, 'Quote it: ">8.5.0"'),
    "    requires:\n      cann: !=8.5.0": (6, 'Quote it: "!=8.5.0"'),
    "    requires: {cann: >=8.5.0,<9, torch: 2.9}": (5, 'Quote it: ">=8.5.0,<9"'),
    "gitlab:\xa0\n  install: .": (5, "plain space"),
    "    requires: A2": (5, "mapping of gates"),
    "\tranks: 2": (5, "Use spaces"),
    "registry:\xa0a\n# why\n\nmatrices: {}": (5, "plain space"),
    "    ranks\uff1a2\n    cold: true": (5, "plain colon"),
    "    env: {A: 'open\n    cold: true\n": (5, "not valid YAML"),
    "    env:\n      ID: {rank}": (6, "Quote text that starts with {"),
    "    env: {A-B: x}": (5, "cannot name a variable"),
    '    env: {A: "\\0"}': (5, "NUL"),
    "    overrides:\n      *::test_x: {alone: true}": (6, "in quotes"),
    "    overrides: {x: {disabled: false}}": (5, "not a reason"),
    "    mounts: data": (5, "not a mount"),
    "    setup: !!python/object:os.system x": (5, "as a tag"),
    "  other:": (5, "Give it `tests` or `command`"),
    "  other: {tests: []}": (5, "neither `tests` nor `command`"),
    "  other: tests": (5, "Expected a mapping"),
    "  other: {test: tests}": (5, "Did you mean 'tests'?"),
    "  -x: {tests: tests}": (5, "cannot be a name"),
    "  other:\n    tests:\n      - tests\n      - tests/test_sum.py": (8, "Did you mean 'test_sums.py'?"),
    "---\nversion: 1": (5, "second YAML document"),
    "matrix: {}": (5, "Did you mean 'matrices'?"),
    "matrices:\n  m:\n    axes:\n      cann:\n      - 8.5.0\n      - 8.5.x": (10, "not a cann version"),
    "matrices:\n  m:\n    axes: {pytorch: 2.9.0}": (7, "Did you mean 'torch'?"),
    "matrices:\n  m:\n    axes: {torch: []}": (7, "has no values"),
    "matrices:\n  m:\n    axes: {A: 1}\n    exclude: [{B: 1}]": (8, "no axis 'B'"),
    "matrices:\n  m:\n    axes: {A: 1}\n    exclude: [{A: 1}]": (6, "Every cell"),
    "matrices:\n  m: {image: asend}": (6, "Did you mean 'ascend'?"),
    "images: {i: {image: 'x:{cann}'}}\nmatrices:\n  m: {image: i}": (7, "needs {cann}"),
    "images:\n  i: {context: tests}": (6, "'tests/Dockerfile' does not exist"),
    "images:\n  i: {args: {A: 1}}": (6, "neither `context` nor `image`"),
    "registry: https://example.com": (5, "no scheme"),
    FLOW + "      - {suite: unti}": (9, "Did you mean 'unit'?"),
    FLOW + "      - {run: ls}": (9, "no name"),
    FLOW + "      - {name: x, run: ls, artifacts: ../x}": (9, "outside the repository"),
    FLOW + "      - {suite: unit, timeout: 5m}": (9, "only with `run`"),
    FLOW + "      - {name: lint, run: ls}\n      - {suite: unit, needs: lnt}": (10, "Did you mean 'lint'?"),
    FLOW + "      - {name: x, run: ls, needs: unit}\n      b: {suite: unit}": (9, "later stage"),
    FLOW + "      - {name: x, run: ls, needs: y}\n      - {name: y, run: ls, needs: x}": (
        9,
        "'x' needs 'y' needs",
    ),
    FLOW + "      - {suite: unit}\n      - {suite: unit, name: again}": (10, "already runs"),
    "workflows:\n  unit: {stages: {a: {suite: unit}}}": (6, "A suite is named 'unit' too"),
    "workflows:\n  w: {when: nightly, stages: {a: {suite: unit}}}": (6, "schedule"),
    "workflows:\n  w: {when: tag}": (6, "'stages' is missing"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_gives_one_error(errors, slip):
    line, remedy = SLIPS[slip]
    [error] = errors(HEAD + slip)
    assert error.startswith(f"ci.yml:{line}: ")
    assert remedy in error


def test_all_errors_come_at_once_in_order(errors):
    found = errors("""
        version: 2
        suites:
          a:
            tests: nowhere
            rnks: 2
            requires:
              cann: latest
              torch: nine
              python: three
            backend: mpi
            backend: gloo
        matrices:
          m: {axes: {cann: new}}
        workflows:
          w: {stages: {s: {suite: a, needs: a}}}
    """)
    assert [int(error.split(":")[1]) for error in found] == [1, 4, 5, 7, 8, 9, 10, 11, 13, 15]


@pytest.mark.parametrize(("encoding", "line"), [("gbk", 5), ("utf-16", 1), ("utf-16-be", 5), ("utf-32", 1)])
def test_other_encodings(errors, encoding, line):
    [error] = errors((HEAD + "# 测试\n").encode(encoding))
    assert error.startswith(f"ci.yml:{line}: ")
    assert "as UTF-8" in error


def test_an_empty_file_says_what_it_lacks(errors):
    assert ["no suite" in error or "`version: 1`" in error for error in errors("")] == [True, True]


def test_a_missing_pipeline(repo):
    with pytest.raises(UsageError, match="ci-lib init"):
        load(Path("pipelines"))


def test_a_credential_is_refused_and_not_repeated(errors, loaded):
    [error] = errors(HEAD + "gitlab: {install: 'git+https://me:hunter2@example.com/x.git'}")
    assert "credential" in error
    assert "hunter2" not in error
    for source in ("git+https://job:${CI_JOB_TOKEN}@example.com/x.git@v1", "git+ssh://git@example.com/x.git"):
        assert loaded(HEAD + f"gitlab: {{install: '{source}'}}").gitlab.install == source


def _doubling(entry):
    return ".0: &a0 {k: v}\n" + "".join(
        f".{n + 1}: &a{n + 1} {entry.replace('@', f'*a{n}')}\n" for n in range(60)
    )


# Without its limit, each of these would never finish, or would overflow the stack.
EXCESSES = {
    "KiB": "#" * 600_000,
    "deep": ".a: " + "[" * 100_000,
    "nest more": _doubling("[@]"),
    "expands to over": _doubling("[@, @]"),
    "Nest fewer aliases": _doubling("{<<: [@, @]}"),
    "combinations": "matrices: {m: {axes: {" + ", ".join(f"A{n}: [0, 1]" for n in range(60)) + "}}}",
    "as an alias": ".a: &a [*a]",
}


@pytest.mark.parametrize("limit", EXCESSES)
def test_limits(errors, limit):
    [error] = errors(HEAD + EXCESSES[limit])
    assert limit in error


def test_doubts_are_warnings(loaded):
    warnings = loaded("""
        version: 1
        suites:
          s: {tests: tests, requires: {device: Ascend910C}}
        matrices:
          m:
            axes: {cann: 8.3.RC1, torch: 2.9.0, A: [1, 2]}
            exclude: {A: 3}
    """).warnings
    assert [warning.split(": ")[0] for warning in warnings] == ["ci.yml:3", "ci.yml:5", "ci.yml:7"]
    assert "cann 8.3.RC1 with torch 2.9.0" in warnings[1]


@pytest.mark.parametrize(("values", "warns"), [("0, 1", True), ("[a\uff0cb]", True), ("['0,1', 2]", False)])
def test_a_mistyped_list_on_an_own_axis_draws_a_warning(loaded, values, warns):
    warnings = loaded(f"{HEAD}matrices:\n  m:\n    axes:\n      MODE: {values}").warnings
    assert ["ci.yml:8" in text and "is one value" in text for text in warnings] == [True] * warns


def test_a_suggestion_is_made_only_when_it_is_close(errors):
    far, near = errors("version: 1\nsuites: {s: {command: 'true',\n cache: 1,\n grase: 1}}")
    assert ("Did you mean" in far, "Did you mean 'grace'?" in near) == (False, True)
