"""Which jobs run on emulated chips, under which names, and with which packages."""

import pytest

from ci_lib.model.errors import UsageError
from ci_lib.pipeline import emulation, on_runners, plan

LAB = """
    version: 1
    runners:
      A2: {count: 8, tags: [a2]}
      H100: {count: 8, tags: [h100]}
    matrices:
      chips:
        image: ascend
        axes: {device: [A2, Ascend910_9392], cann: [8.5.0, 9.0.0], torch: 2.9.0, torch_npu: 2.9.0}
      mixed: {axes: {device: [Ascend910B4, Ascend310P3, H100, cpu]}}
      twins: {axes: {MODE: [a, A]}}
    suites:
      unit: {tests: tests, fallback_packages: [torch==2.13.0, einops]}
      on-a3: {tests: tests, requires: {device: A3}}
      wide: {tests: tests, ranks: 16}
      plain: {tests: tests, backend: gloo}
    workflows:
      request:
        stages:
          first:
            - {suite: unit, matrix: chips, emulate: true}
            - {suite: on-a3, emulate: true}
            - {suite: plain}
          then: [{suite: unit, matrix: chips}]
      other:
        stages:
          first: [{suite: unit, matrix: mixed, emulate: true}, {suite: unit, matrix: twins, emulate: true}]
"""
A2, A3 = (f"{chip}-torch2.9.0-npu2.9.0-emulated" for chip in ("A2", "A3"))


def cells(planned):
    return [job.cell_id for job in planned.jobs if job.runs]


def test_an_emulated_step_needs_no_chip_no_image_and_claims_no_cann(loaded):
    pipeline = loaded(LAB)
    emulated, without_matrix, _, real = on_runners(pipeline, plan(pipeline, "request")).steps
    assert [step.step.name for step in (emulated, real)] == ["unit-emulated", "unit"]
    assert [(job.cell_id, job.emulated, job.runs) for job in emulated.jobs] == [
        (A2, "A2", True),
        (A3, "A3", True),
    ]
    assert {(job.image, job.runner, "cann" in job.axes) for job in emulated.jobs} == {(None, None, False)}
    assert [job.cell_id for job in without_matrix.jobs] == ["A3-emulated"]
    assert [(job.emulated, bool(job.image)) for job in real.jobs] == [("", True)] * 4


def test_only_ascend_cells_are_emulated_and_none_of_them_falls_to_a_real_chip(loaded):
    mixed, twins = plan(loaded(LAB), "other").steps
    assert {job.cell_id: job.reason for job in mixed.jobs} == {
        "A2-emulated": "",
        "310P3-emulated": "needs Ascend310P3, and only A2 and A3 are emulated",
        "H100": "",
        "cpu": "",
    }
    assert len({job.cell_id.lower() for job in twins.jobs}) == 2


@pytest.mark.parametrize(
    ("request_", "wanted"),
    [
        (("unit", None, (), "A3"), ["A3-emulated"]),
        (("unit", "chips", (), "A2"), [A2]),
        (("unit", "chips", [A3], "A3"), [A3]),
        (("unit", None, [A3]), [A3]),
        (("unit", "chips", ["cann=8.5.0,device=A2"], "A2"), [A2]),
        (("unit", "chips", ["cann=8.5.0,device=A2"]), ["A2-cann8.5.0-torch2.9.0"]),
        (("request", None, [A2]), [A2]),
        (("request", None, ["cann=8.5.0,device=A2"]), [A2, "A2-cann8.5.0-torch2.9.0"]),
        (("request", None, (), "A2"), [A2, ""]),
    ],
)
def test_choosing(loaded, request_, wanted):
    assert cells(plan(loaded(LAB), *request_)) == wanted


@pytest.mark.parametrize(
    ("request_", "why"),
    [
        (("plain", None, ()), "its backend is gloo"),
        (("on-a3", None, ()), "needs device A3"),
        (("wide", None, ()), "needs 16 devices"),
        (("unit", "mixed", ["H100"]), "its device is H100"),
        (("unit", "chips", [A3]), "needs A3, and --emulate names A2"),
    ],
)
def test_the_flag_is_refused_where_nothing_would_be_emulated(loaded, request_, why):
    with pytest.raises(UsageError, match=why):
        plan(loaded(LAB), *request_, "A2")


@pytest.mark.parametrize(
    ("suite", "steps", "why"),
    [
        ("backend: nccl, fallback: emulated", "{suite: s}", "Only Ascend chips are emulated"),
        ("nodes: 2, fallback: emulated", "{suite: s}", "on one node"),
        ("fallback: [gloo, emulated]", "{suite: s}", "write it last"),
        ("emulate: A2", "{suite: s}", "'emulate'"),
        ("backend: gloo", "{suite: s, emulate: true}", "no Ascend cell to emulate: its backend is gloo"),
        ("nodes: 2", "{suite: s, emulate: true}", "several `nodes`"),
        ("ranks: 2", "{name: a, run: ls, emulate: true}", "`suite`"),
        ("fallback: emulated", "{suite: s}, {suite: s, emulate: true}", "in cell A2-emulated"),
    ],
)
def test_errors(errors, suite, steps, why):
    text = f"version: 1\nsuites: {{s: {{tests: tests, {suite}}}}}\nworkflows: {{w: {{stages: {{a: [{steps}]}}}}}}"
    assert why in "\n".join(errors(text))


@pytest.mark.parametrize(
    ("own", "axes", "torch", "torch_npu"),
    [
        ("[torch, einops]", "device: A2", "2.13.0", "2.13.0.*"),
        ("[torch==2.12.0, einops]", "device: A2", "2.12.0", "2.12.0.*"),
        ("[torch_npu==2.7.1.post2, einops]", "device: A2", "2.7.1", "2.7.1.post2"),
        ("[torch==2.13.0, torch-npu==2.13.0, einops]", "torch: 2.9.0", "2.9.0", "2.9.0.*"),
        ("[torch==2.13.0, einops]", "cann: 8.5.0, torch: 2.7.1", "2.7.1", "2.7.1.post2"),
    ],
)
def test_packages_fit_each_other(loaded, own, axes, torch, torch_npu):
    suites = f"suites: {{s: {{tests: tests, fallback_packages: {own}}}}}"
    [job] = plan(
        loaded(f"version: 1\nmatrices: {{m: {{axes: {{{axes}}}}}}}\n{suites}"), "s", "m", (), "A2"
    ).jobs
    named = [package.partition(";")[0] for package in emulation.packages(job)]
    assert {f"torch=={torch}+cpu", f"torch-npu=={torch_npu}", "ziglang", "einops"} <= set(named)
    assert all(torch in package for package in named if package.startswith("torch"))
