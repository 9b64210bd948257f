"""The manual is true. Its pipelines are checked in tests/pipeline, and its Python examples in tests/kit."""

import re
import shlex

import pytest

from ci_lib.cli.parser import parse
from ci_lib.model.suite import CLAIMED_AXES, Cell
from ci_lib.model.workflows import variables_of
from tests.support import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
REFERENCE = (REPOSITORY / "docs/reference.md").read_text()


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


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in REPOSITORY.glob("docs/*.md"))


def test_pages_that_the_source_names_exist():
    files = [*REPOSITORY.glob("ci_lib/**/*.py"), *REPOSITORY.glob("images/*/Dockerfile")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named
    assert {page for page in named if not (REPOSITORY / page).exists()} == set()


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        parse([*command, "--help"])
    return capsys.readouterr().out


def numeric_default(text):
    return re.findall(r"\(default:\s+(\d+)\)", text)


def documented_flags():
    """Return the numeric default of each (command, flag) in the reference's tables."""
    flags = {}
    for section in REFERENCE.split("\n## "):
        commands_in_heading = re.findall(r"`(\w+)`", section.partition("\n")[0])
        for row in re.findall(r"^\| (`-.*) \|$", section, re.MULTILINE):
            names, *others, meaning = row.split(" | ")
            for command in commands_in_heading or others[0].split(", "):
                for flag in re.findall(r"--[\w-]+", names):
                    flags[command, flag] = numeric_default(meaning)
    return flags


def test_the_reference_has_every_command_and_flag(capsys):
    commands = re.findall(r"^    (\w+) ", help_of(capsys), re.MULTILINE)
    assert set(re.findall(r"`ci-lib (\w+)", REFERENCE)) == set(commands)

    flags = {}
    for command in commands:
        for entry in re.split(r"\n  (?=-)", help_of(capsys, command))[1:]:
            flag = re.search(r"--[\w-]+", entry)[0]
            if flag != "--help":
                flags[command, flag] = numeric_default(entry)
    assert documented_flags() == flags


def test_the_reference_has_every_variable():
    source = "".join(file.read_text() for file in REPOSITORY.glob("ci_lib/**/*.py"))
    cell = Cell("cell", dict.fromkeys(CLAIMED_AXES, "1"))
    name = re.compile(r"CI_LIB_(?!TEST_)[A-Z_]+")  # those are for our own tests
    assert set(name.findall(REFERENCE)) == {*name.findall(source), *variables_of(cell)}


def test_each_term_is_defined_once_and_the_reference_says_where():
    defined = [
        (term.replace("axes", "axis"), page.name)
        for page in REPOSITORY.glob("docs/*.md")
        for term in re.findall(r"(?<=\s)\*(\w[\w -]*)\*(?!\*)", page.read_text())
    ]
    rows = re.findall(r"\((\S+\.md)\) \| (.*) \|", REFERENCE.partition("## Where terms are explained")[2])
    listed = {term: page for page, terms in rows for term in terms.split(", ")}
    assert listed
    assert sorted((term.removesuffix("s"), page) for term, page in defined) == sorted(
        (term.removesuffix("s"), page) for term, page in listed.items()
    )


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
