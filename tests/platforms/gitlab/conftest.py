import argparse
import textwrap
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from ci_lib.cli import gitlab


@pytest.fixture
def command(repository):
    """`ci-lib gitlab` in a new repository."""

    def command(pipeline, output=None, check=False):
        Path("pipelines/ci.yml").write_text(textwrap.dedent(pipeline), "utf-8")
        return gitlab.run(argparse.Namespace(file="pipelines", output=output, check=check))

    return command


@pytest.fixture
def generated(command):
    """The generated file as GitLab reads it: as YAML 1.1, with `extends` resolved and templates gone."""

    def generated(pipeline):
        assert command(pipeline) == 0
        document = YAML(typ="safe").load("%YAML 1.1\n---\n" + Path(".gitlab-ci.yml").read_text("utf-8"))
        return {name: _extended(document, entry) for name, entry in document.items() if name[0] != "."}

    return generated


def _extended(document, entry):
    if "extends" not in entry:
        return entry
    bases = [entry["extends"]] if isinstance(entry["extends"], str) else entry["extends"]
    merged = {}
    for layer in (*(_extended(document, document[base]) for base in bases), entry):
        for key, value in layer.items():
            is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = {**merged[key], **value} if is_table else value
    return merged
