import argparse
import textwrap
from pathlib import Path

import pytest

from ci_lib.cli import gitlab
from tests.platforms.services.gitlab import read_jobs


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
        return read_jobs(".gitlab-ci.yml")

    return generated
