"""The settings that the manual gives for runners, read as the runners read them."""

import re

import pytest
from ruamel.yaml import YAML

from tests.support import REPOSITORY

tomllib = pytest.importorskip("tomllib")
MANUAL = (REPOSITORY / "docs/ci.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_each_gitlab_runner_keeps_a_cache():
    """Only `gitlab-runner register` adds the volume, and a pod's own cache ends with it."""
    runners = [
        runner
        for block in blocks("toml")
        if "[[runners]]" in block
        for runner in tomllib.loads(block)["runners"]
    ]
    assert {runner["executor"] for runner in runners} == {"docker", "kubernetes"}
    for runner in runners:
        assert "cache" in runner or "/cache" in runner["docker"]["volumes"], runner["name"]


def test_under_arc_the_jobs_own_container_gets_the_devices():
    """The hook merges the container named `$job` into the job's, and starts any other beside it."""
    [template] = (
        YAML(typ="safe").load(block)["spec"] for block in blocks("yaml") if block.startswith("spec:")
    )
    [container] = template["containers"]
    assert (container["name"], bool(container["resources"]["limits"])) == ("$job", True)
    assert {mount["name"] for mount in container["volumeMounts"]} == {
        volume["name"] for volume in template["volumes"]
    }
