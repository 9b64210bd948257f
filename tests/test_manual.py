"""The manual's examples work. Pipelines are checked in tests/pipeline, and the kit's page in tests/kit."""

import re
import shlex

import pytest

from ci_lib.cli.parser import parse
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    fences = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for found, text in fences if found == language]


def test_commands_parse():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    commands = [words for line in lines for words in re.findall(r"(?:^|&& |=\S+ )ci-lib ([^&>#]*)", line)]
    assert len(commands) > 10
    for command in commands:
        assert parse(shlex.split(command)).command == command.split()[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_first_example_passes(project):
    project.write("test_example.py", blocks(REPOSITORY / "docs/writing-tests.md", "python")[0])
    ran = project.run("test", "test_example.py", "--backend", "gloo")
    assert ran.outcomes == {"test_all_reduce[ranks2]": "passed", "test_all_reduce[ranks4]": "passed"}


def test_readme_shows_a_real_failure(project):
    project.write(
        "test_sum.py",
        """
        import pytest, torch

        @pytest.mark.ranks(2)
        def test_sum(world):
            tensor = torch.ones(4).view(2, 2 + world.rank)
            torch.distributed.all_reduce(tensor)
        """,
    )
    output = project.run("test", "test_sum.py", "--seed", "668604").output
    [shown] = blocks(REPOSITORY / "README.md", "")
    # The time varies, and on a busy machine so does where rank 0 had got to.
    for line in re.sub(r"FAIL .*s  | in test_sum .*|\.\.\.", "", shown).splitlines():
        assert line in output


def test_noxfile_lists_the_packages_dependencies():
    declared = (
        (REPOSITORY / "pyproject.toml").read_text().partition("dependencies = [")[2].partition("]\n")[0]
    )
    header = (REPOSITORY / "noxfile.py").read_text().partition('"""')[0]
    assert set(re.findall(r'"(.*)"', header)) - set(re.findall(r'"(.*)"', declared)) == {"nox>=2025.2.9"}
    assert all(requirement in header for requirement in declared.split())
