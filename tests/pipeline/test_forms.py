"""Files as people write them give the same pipeline as clean ones."""

import codecs
from pathlib import Path

import pytest

from ci_lib.model.codec import Codec
from ci_lib.model.durations import parse_duration
from ci_lib.model.errors import UsageError
from ci_lib.model.gates import Gate
from ci_lib.model.mounts import Mount
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.suite import Override, Suite
from ci_lib.pipeline import load

CLEAN = """\
version: 1
matrices:
  m:
    axes:
      device: ["Ascend910B3"]
      cann: ["8.2.RC1"]
      torch: ["2.1", "2.10"]
suites:
  s:
    tests: ["tests"]
    ranks: 2
    cold: true
    timeout: 5m
"""

FORMS = {
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "document markers": f"---\n{CLEAN}...\n",
    "no quotes": CLEAN.replace('"', ""),
    "quoted numbers": CLEAN.replace("ranks: 2", 'ranks: "2"').replace("version: 1", "version: '1'"),
    "one value for a list": CLEAN.replace('["tests"]', "tests").replace('["8.2.RC1"]', "8.2.RC1"),
    "lower case": CLEAN.lower(),
    "other booleans": CLEAN.replace("true", "Yes"),
    "seconds": CLEAN.replace("5m", "300"),
    "Chinese comments": CLEAN.replace("\n", "  # 每日构建\n"),
    "empty keys": CLEAN + "    requires:\n    env: ~\nworkflows:\n",
    "merge keys": CLEAN.replace(
        "version: 1\n", "version: 1\n.a: &a {ranks: 8}\nx-b: &b {cold: true}\n"
    ).replace("    cold: true\n", "    <<: [*a, *b]\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_same_pipeline(loaded, form):
    clean, other = loaded(CLEAN), loaded(FORMS[form])
    assert (other.suites, other.matrices) == (clean.suites, clean.matrices)


def test_versions_are_text(loaded):
    cells = loaded(CLEAN.replace('"', "").replace("8.2.RC1", "8.0")).matrices["m"].cells
    assert [cell.id for cell in cells] == ["910B3-cann8.0-torch2.1", "910B3-cann8.0-torch2.10"]


def test_chinese_names_and_paths_with_spaces(loaded, repo):
    (repo / "通信 测试").mkdir()
    assert loaded("version: 1\nsuites: {两卡: {tests: 通信 测试}}").suites["两卡"].suite.tests == (
        "通信 测试",
    )


def test_the_least_pipeline_has_the_records_defaults(loaded):
    assert loaded("version: 1\nsuites: {s: {tests: tests}}").suites["s"].suite == Suite("s", ("tests",))


def test_every_key_of_a_suite_arrives(loaded):
    hosted = loaded("""
        version: 1
        suites:
          s:
            tests: tests/test_sums.py::test_one
            pytest_args: -k "a and b"
            launch: torchrun
            env: {ID: "{rank}", JSON: '{"a": 1}', MODE: 010, EMPTY: ""}
            overrides:
              "*::test_x": {requires: {devices: 4}, timeout: 1h30m, disabled: hangs, expect_deaths: on}
            default: {cann: 8.5.0, torch: 2.9.0}
            mounts: [/data, "~/models:/models:ro"]
            shm_size: 2Gi
            shards: 3
          c: {command: [./a, ./b], jobs: Auto}
    """).suites
    suite = hosted["s"].suite
    assert suite.pytest_args == ("-k", "a and b")
    assert suite.env == {"ID": "{rank}", "JSON": '{"a": 1}', "MODE": "010", "EMPTY": ""}
    assert suite.overrides == (
        Override("*::test_x", Gate(devices=4), 5400, disabled="hangs", expect_deaths=True),
    )
    assert hosted["s"].default.axes == {"cann": "8.5.0", "torch": "2.9.0", "torch_npu": "2.9.0"}
    assert hosted["s"].mounts == (Mount("/data", "/data"), Mount("~/models", "/models", read_only=True))
    assert (hosted["s"].shm_size, hosted["s"].shards) == (2 << 30, 3)
    assert hosted["c"].suite == Suite("c", commands=("./a", "./b"), jobs=0)


def test_a_folder_is_merged_and_paths_start_at_the_repository(repo, monkeypatch):
    (repo / "pipelines").mkdir()
    (repo / "pipelines/a.yml").write_text("version: 1\nsuites: {a: {tests: tests}}")
    (repo / "pipelines/b.yaml").write_text("version: 1\nsuites: {b: {tests: tests}}")
    (repo / "pipelines/empty.yml").write_text("# later")
    (repo / "pipelines/notes.txt").write_text("{")
    monkeypatch.chdir("tests")
    pipeline = load(Path("../pipelines"))
    assert (list(pipeline.suites), pipeline.root, pipeline.source) == (["a", "b"], repo, repo / "pipelines")

    (repo / "pipelines/c.yml").write_text("suites:\n  a: {command: x}")
    with pytest.raises(UsageError, match=r"c.yml:2: 'a' is already defined at .*a.yml:2"):
        load(Path("../pipelines"))


@pytest.mark.parametrize(
    ("text", "seconds"), {"90": 90, "90s": 90, "5m": 300, "1h30m": 5400, "0.5": 0.5}.items()
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1", "1h30", "5ms", "m", "inf", "1e3", "1:30", "999999h"])
def test_bad_durations(text):
    with pytest.raises(UsageError):
        parse_duration(text)


def test_each_file_of_a_folder_may_add_a_cluster(repo):
    (repo / "pipelines").mkdir()
    for name in "ab":
        text = f"version: 1\nsuites: {{{name}: {{tests: tests}}}}\nclusters: {{{name}: {{srun: -p {name}}}}}"
        (repo / f"pipelines/{name}.yml").write_text(text)
    assert [cluster.srun for cluster in load(repo / "pipelines").clusters] == [("-p", "a"), ("-p", "b")]


def test_a_suite_reaches_the_nodes_of_a_cluster_whole(loaded):
    keys = "tests: tests, job_timeout: 1h, shm_size: 1g, mounts: /data, default: {cann: 9.0.0}"
    hosted, codec = loaded(f"version: 1\nsuites: {{s: {{{keys}}}}}").suites["s"], Codec(HostedSuite)
    assert codec.decode(codec.encode(hosted)) == hosted
