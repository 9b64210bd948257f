"""What we publish agrees with the models that validate: the examples, the reference and the JSON Schema."""

import json
import re
import textwrap
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from ci_lib.pipeline import json_schema, load, plan

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    f"{page.name}-{number}": textwrap.dedent(block)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"```ya?ml\n(.*?)```", page.read_text("utf-8"), re.DOTALL), 1)
    if re.match(r"(\s*#.*\n)*\s*version: 1\b", block)
}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def make_paths(document):
    for suite in document["suites"].values():
        tests = suite.get("tests", [])
        for path in [tests] if isinstance(tests, str) else tests:
            file = Path(path.lstrip("!@").partition("::")[0].replace("*", "a"))
            (file.parent if file.suffix else file).mkdir(parents=True, exist_ok=True)
            if file.suffix:
                file.write_text("tests" * path.startswith("@"))
    for image in document.get("images", {}).values():
        if "context" in image:
            Path(image["context"], image.get("dockerfile", "Dockerfile")).mkdir(parents=True)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_is_valid_and_draws_no_warning(example, loaded, validator):
    document = YAML(typ="safe").load(EXAMPLES[example])
    validator.validate(document)
    make_paths(document)
    assert plan(loaded(EXAMPLES[example])).warnings == ()


def test_our_own_pipeline(validator):
    validator.validate(YAML(typ="safe").load(ROOT / "pipelines/ci.yml"))
    assert plan(load(ROOT / "pipelines")).warnings == ()


@pytest.mark.parametrize(
    "suite", [{"test": "x"}, {"backend": "mpi"}, {"requires": {"can": "9"}}, {"ranks": 0}]
)
def test_the_schema_refuses_slips(validator, suite):
    assert not validator.is_valid({"version": 1, "suites": {"s": suite}})


def test_every_key_is_documented():
    schema = json_schema()
    keys = {key for model in (schema, *schema["$defs"].values()) for key in model["properties"]}
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    assert {key for key in keys if not re.search(rf"`{key}`|\b{key}:", text)} == set()
