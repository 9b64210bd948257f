"""From a document to the records of a pipeline, with the checks that span several values."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ci_lib.devices import names
from ci_lib.model.errors import suggest
from ci_lib.model.hardware.emulation import EMULATED
from ci_lib.model.hardware.versions import COMPONENTS
from ci_lib.model.pipeline import (
    SHIPPED_IMAGES,
    Cluster,
    DefaultCell,
    HostedSuite,
    Image,
    Matrix,
    MatrixRules,
    Pipeline,
    Runner,
    Workflow,
)
from ci_lib.model.suite import Override, Suite
from ci_lib.pipeline import axes, emulation, matrices, schema, suite_paths, workflows
from ci_lib.pipeline.documents import find_root, read_all
from ci_lib.pipeline.fields import Context, why_missing
from ci_lib.pipeline.problems import Items, Key, Place, Problems, Section, locate
from ci_lib.pipeline.schema import Values

Names = tuple[str, ...]


def load(path: Path) -> Pipeline:
    """Read a file, or a folder of them. Raises one UsageError that lists every error."""
    problems = Problems()
    if not os.path.lexists(path) and (from_root := find_root(Path.cwd()) / path).exists():
        path = Path(os.path.relpath(from_root))
    source = Path(os.path.abspath(path))
    pipeline = _Loader(read_all(path, problems), find_root(source), problems).pipeline(source)
    problems.check()
    return pipeline


class _Loader:
    """Validates entry by entry and leaves out the broken ones, so that one slip hides no other."""

    def __init__(self, document: Section, root: Path, problems: Problems) -> None:
        self._document = document
        self._root = root
        self._problems = problems
        names = {"suite": self._names("suites"), "matrix": self._names("matrices")}
        self._context = Context(root, {**names, "image": [*SHIPPED_IMAGES, *self._names("images")]}, problems)

    def pipeline(self, source: Path) -> Pipeline:
        top = self._top_level()
        images = {name: Image(name) for name in SHIPPED_IMAGES}
        images |= {
            name: self._image(Image(name, **values)) for name, values in self._entries("images", Image)
        }
        tests = {name: self._tests(name) for name in self._names("suites")}
        suites = {
            name: self._suite(name, values, tests[name], images)
            for name, values in self._entries("suites", HostedSuite)
        }
        self._warn_of_private_folder()
        grids = matrices.with_distinct_ids(dict(self._matrices(images)))
        flows = {
            name: self._workflow(name, values, grids, suites)
            for name, values in self._entries("workflows", Workflow)
        }
        runners = tuple(runner for device in self._names("runners") for runner in self._runners(device))
        clusters = tuple(self._cluster(name, values) for name, values in self._entries("clusters", Cluster))
        return Pipeline(
            self._root,
            source,
            **{field: value for field, value in top.items() if field not in schema.SECTIONS},
            suites=suites,
            matrices=grids,
            workflows=flows,
            images=images,
            runners=runners,
            clusters=clusters,
            warnings=self._problems.warnings(),
        )

    def _top_level(self) -> Values:
        if not self._document.get("suites"):
            self._error(("suites",), "There is no suite. Add one, like `suites: {unit: {tests: tests}}`.")
        return self._validate(Pipeline, self._document, ()) or {}

    def _image(self, image: Image) -> Image:
        path = ("images", image.name)
        if image.context and (complaint := why_missing(self._root, f"{image.context}/{image.dockerfile}")):
            self._error((*path, "dockerfile"), complaint)
        if image.ready and image.args:
            self._error((*path, "args"), "A ready image is not built, so it takes no `args`. Remove them.")
        if not image.context and not image.ready and image.name not in SHIPPED_IMAGES:
            self._error(path, "This has neither `context` nor `image`. Add one.")
        return image

    def _suite(
        self, name: str, values: Values, tests: tuple[Names, Names], images: Mapping[str, Image]
    ) -> HostedSuite:
        path = ("suites", name)
        values["tests"], values["excluded"] = tests
        overrides = values.get("overrides", {})
        values["overrides"] = tuple(Override(pattern, **settings) for pattern, settings in overrides.items())
        if isinstance(values.get("ranks"), str):
            values["ranks_axis"] = values.pop("ranks")
        if (default := values.pop("default", None)) and default.image in images:
            versions = axes.completed(
                {axis: text for axis, text in asdict(default).items() if text and axis != "image"}
            )
            values["default"] = DefaultCell(images[default.image], versions)
            self._check_points((*path, "default"), [{**versions, "device": ""}], images[default.image])
        suite = Suite(name, **_fields_of(Suite, values))
        self._check_suite(path, suite)
        return HostedSuite(suite, **_fields_of(HostedSuite, values))

    def _check_suite(self, path: tuple[Key, ...], suite: Suite) -> None:
        self._check_env((*path, "env"), suite.env)
        for override in suite.overrides:
            override_path = (*path, "overrides", override.pattern)
            self._check_env((*override_path, "env"), override.env)
            if bool(override.quarantine) != bool(override.until):
                remedy = "Give both, like {quarantine: hangs on A3, until: 2027-01-31}."
                self._error(override_path, f"A quarantine has a reason and a last day. {remedy}")
        if EMULATED in suite.fallback:
            if why := emulation.why_not_ascend(suite):
                self._error((*path, "fallback"), f"Only Ascend chips are emulated, and {why}. Write gloo.")
            elif suite.fallback[0] != EMULATED:
                self._error(
                    (*path, "fallback"), "gloo is always at hand, so write it last: [emulated, gloo]."
                )
            elif suite.nodes != 1:
                self._error(
                    (*path, "fallback"), "Emulated chips are on one node. Write gloo, or remove `nodes`."
                )
        if suite.nodes != 1 and suite.private_network:
            self._error(
                (*path, "private_network"), "Ranks on several `nodes` need the real network. Remove this."
            )

    def _tests(self, suite: str) -> tuple[Names, Names]:
        """Return the tests and the exclusions. They are looked for also in a suite that has other slips."""
        path, keys = ("suites", suite, "tests"), self._document["suites"][suite]
        written = keys.get("tests") if isinstance(keys, Section) else None
        entries = [
            (entry.strip(), self._at((*path, index)))
            for index, entry in enumerate(written if isinstance(written, Items) else [written])
            if isinstance(entry, str) and entry.strip()
        ]
        errors = self._problems.count()
        tests, excluded = suite_paths.expand(entries, self._root, self._problems)
        if entries and not tests and errors == self._problems.count():
            self._error(path, "This leaves no test. Name some, and exclude fewer.")
        return tests, excluded

    def _warn_of_private_folder(self) -> None:
        """It warns once, however many suites have the key."""
        for name in self._names("suites"):
            keys = self._document["suites"][name]
            if isinstance(keys, Section) and "private_folder" in keys:
                text = (
                    "`private_folder` has no effect: what tests write stays where they wrote it. Remove it."
                )
                self._problems.warn(self._at(("suites", name, "private_folder")), text)
                return

    def _check_env(self, path: tuple[Key, ...], env: Mapping[str, str]) -> None:
        for name, value in env.items():
            if found := re.search(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", value):
                remedy = f"For that variable's value, write {{env:{found[1] or found[2]}}}."
                self._problems.warn(self._at((*path, name)), f"{found[0]} stays as text in {name}. {remedy}")

    def _matrices(self, images: Mapping[str, Image]) -> Iterator[tuple[str, Matrix]]:
        entries = {name: MatrixRules(**values) for name, values in self._entries("matrices", MatrixRules)}
        sizes = {name: matrices.size(rules.axes, rules.include) for name, rules in entries.items()}
        if sum(sizes.values()) > matrices.MAX_CELLS:
            self._error(
                ("matrices", max(sizes, key=sizes.__getitem__)),
                f"The matrices have over {matrices.MAX_CELLS:,} combinations. Give the axes fewer values.",
            )
            return
        for name, rules in entries.items():
            # An axis without values was complained about, and would only lead to more complaints here.
            if all(all(choices.values()) for choices in (rules.axes, *rules.exclude, *rules.include)):
                yield name, self._matrix(name, rules, images.get(rules.image))

    def _matrix(self, name: str, rules: MatrixRules, image: Image | None) -> Matrix:
        path = ("matrices", name)
        found = matrices.expand(rules.axes, rules.exclude, rules.include, rules.listed_only)
        known = {*rules.axes, *(axis for point in found.points for axis in point)}
        for index in found.idle_excludes:
            place = (*path, "exclude", index)
            for axis in sorted(set(rules.exclude[index]) - known):
                self._error((*place, axis), f"This matrix has no axis {axis!r}. {suggest(axis, known)}")
            self._problems.warn(self._at(place), "This excludes nothing. Correct it or remove it.")
        if not found.points:
            self._error(path, "Every cell of this matrix is left out. Check `exclude` and `listed_only`.")
        self._check_points(path, found.points, image)
        return Matrix(name, matrices.cells(found.points, rules.image), image, found.gaps)

    def _check_points(self, path: tuple[Key, ...], points: Iterable[axes.Axes], image: Image | None) -> None:
        place = self._at(path)
        for point in points:
            if not axes.is_listed(point):
                self._problems.warn(place, _unlisted(point))
            for axis in axes.placeholders(image.ready) if image else ():
                if axis not in point:
                    remedy = "Give every cell that axis, or correct the placeholder."
                    self._error((*path, "image"), f"The image needs {{{axis}}}, which is not set. {remedy}")

    def _workflow(
        self,
        name: str,
        values: Values,
        grids: Mapping[str, Matrix],
        suites: Mapping[str, HostedSuite],
    ) -> Workflow:
        if name in self._context.names["suite"]:
            self._error(("workflows", name), f"A suite is named {name!r} too. Rename one of them.")
        return workflows.workflow(
            name, values, grids, suites, lambda path: self._at(("workflows", name, *path)), self._problems
        )

    def _runners(self, device: str) -> Iterator[Runner]:
        path, written = ("runners", device), self._document["runners"][device]
        if doubt := names.doubt(device):
            self._problems.warn(self._at(path), doubt)
        sizes = (
            [((*path, index), size) for index, size in enumerate(written)]
            if isinstance(written, Items)
            else [(path, written)]
        )
        for place, size in sizes:
            if (values := self._validate(Runner, size, place)) is not None:
                yield Runner(axes.spell("device", device), **values)

    def _cluster(self, name: str, values: Values) -> Cluster:
        path, cluster = ("clusters", name), Cluster(name, **values)
        if cluster.device and (doubt := names.doubt(cluster.device)):
            self._problems.warn(self._at((*path, "device")), doubt)
        containers = cluster.pod.get("containers")
        has_container = isinstance(containers, list) and containers and isinstance(containers[0], dict)
        if "pod" in values and not has_container:
            remedy = "Write the pod's `spec` here, like {containers: [{resources: {limits: {cpu: 8}}}]}."
            self._error((*path, "pod"), f"This has no list of `containers`. {remedy}")
        return replace(cluster, device=cluster.device and axes.spell("device", cluster.device))

    def _names(self, section: str) -> list[str]:
        entries = self._document.get(section)
        return list(entries) if isinstance(entries, Section) else []

    def _entries(self, section: str, record: type) -> Iterator[tuple[str, Values]]:
        for name in self._names(section):
            values = self._validate(record, self._document[section][name], (section, name))
            if values is not None:
                yield name, values

    def _validate(self, record: type, data: object, path: tuple[Key, ...]) -> Values | None:
        try:
            return schema.validate(record, data, self._context)
        except ValidationError as error:
            for details in error.errors():
                self._error((*path, *details["loc"]), _complaint(details, (*path, *details["loc"])))
            return None

    def _error(self, path: tuple[Key, ...], text: str) -> None:
        self._problems.error(self._at(path), text)

    def _at(self, path: tuple[Key, ...]) -> Place:
        return locate(self._document, path)


def _fields_of(record: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(record) if field.name in values}


def _complaint(details: ErrorDetails, path: tuple[Key, ...]) -> str:
    key = next(part for part in reversed(path) if isinstance(part, str) and part != "[key]")
    if details["type"] == "missing":
        return f"The key {key!r} is missing. Add {'`version: 1`' if key == 'version' else 'it'}."
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}"
    found = "a list" if isinstance(details["input"], list) else f"{details['input']!r:.60}"
    return (
        f"{key}: Expected a mapping, found {found}. Write `key: value` pairs, with a space after the colon."
    )


def _unlisted(point: axes.Axes) -> str:
    pair = {axis: point[axis] for axis in ("cann", "torch")}
    # Name no more than it takes to be unlisted, so that cells with one cause share one warning.
    shown = pair if not axes.is_listed(pair) else {axis: point[axis] for axis in point if axis in COMPONENTS}
    remedy = "It may still work." if "torch_npu" in point else "Name a torch_npu for it, or leave it out."
    return f"Huawei does not list {' with '.join(f'{axis} {text}' for axis, text in shown.items())}. {remedy}"
