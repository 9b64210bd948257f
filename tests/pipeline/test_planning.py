import pytest

from ci_lib.model.errors import UsageError
from ci_lib.pipeline import default_job, plan

PIPELINE = """
    version: 1
    images:
      lab: {image: "lab/npu:{cann}-{torch}"}
    runners:
      A2: {count: 4}
    matrices:
      wide:
        image: lab
        axes:
          device: [Ascend910B3, Ascend910_9391]
          cann: [8.3.rc1, 9.0.0]
          torch: [2.8.0, 2.9.0]
        listed_only: true
        exclude: {device: A3, cann: 8.3}
      own:
        axes: {NPU_ASD_ENABLE: [0, 1], cann: 8.5.0, torch: 2.9.0}
        include: {cann: 8.5.0, torch: 2.9.0, torch_npu: 2.9.0.post1}
    suites:
      new: {tests: tests, requires: {cann: ">=9"}, default: {cann: 8.5.0, torch: 2.9.0}}
      big: {tests: tests, ranks: 8}
      gpu: {tests: tests, backend: nccl}
    workflows:
      nightly:
        stages:
          build:
            - {name: check, run: twine check dist/*, needs: wheel}
            - {name: wheel, run: make, artifacts: dist}
          test:
            - {suite: new, matrix: wide, needs: wheel}
            - {suite: big, matrix: wide}
            - {suite: big, matrix: own}
"""


@pytest.fixture
def pipeline(loaded):
    return loaded(PIPELINE)


def reasons(planned):
    return {job.cell_id: job.reason for job in planned.jobs}


def test_gates_give_reasons_and_the_matrix_gives_gaps(pipeline):
    assert reasons(plan(pipeline, "new", "wide")) == {
        "910B3-cann8.3.RC1-torch2.8.0": "needs cann >=9, the cell has 8.3.RC1",
        "910B3-cann9.0.0-torch2.8.0": "",
        "910B3-cann9.0.0-torch2.9.0": "",
        "910_9391-cann9.0.0-torch2.8.0": "",
        "910_9391-cann9.0.0-torch2.9.0": "",
    }
    assert [gap.reason for gap in pipeline.matrices["wide"].gaps] == [
        "not a listed pairing",
        *["excluded"] * 2,
    ]


def test_a_job_has_its_torch_npu_image_and_runner(pipeline):
    [job] = plan(pipeline, "new", "wide", ["910B3-cann9.0.0-torch2.9.0"]).jobs
    assert (job.axes["torch_npu"], job.image.ready, job.runner.device) == (
        "2.9.0.post2",
        "lab/npu:9.0.0-2.9.0",
        "A2",
    )


def test_own_axes_and_a_named_torch_npu_show_in_the_id(pipeline):
    assert [cell.id for cell in pipeline.matrices["own"].cells] == [
        "cann8.5.0-torch2.9.0-NPU_ASD_ENABLE.0",
        "cann8.5.0-torch2.9.0-NPU_ASD_ENABLE.1",
        "cann8.5.0-torch2.9.0-npu2.9.0.post1",
    ]


def test_ranks_beyond_the_runners_devices_are_a_gap(pipeline):
    found = reasons(plan(pipeline, "big", "wide", ["cann=9.0.0,torch=2.9.0"]))
    assert list(found.values()) == ["needs 8 devices, the cell has 4", ""]


def test_a_suite_that_no_cell_can_run_warns(pipeline):
    assert "No cell can run the suite 'gpu'" in plan(pipeline, "gpu", "wide").warnings[-1]


def test_a_suite_alone_names_no_cell(pipeline):
    [job] = plan(pipeline, "new").jobs
    assert (job.cell, job.runs) == (None, True)
    job = default_job(pipeline, "new", "Ascend910B4")
    assert (job.cell_id, job.image.name) == ("910B4-cann8.5.0-torch2.9.0", "ascend")


def test_without_a_name_every_suite_shows_where_workflows_put_it(pipeline):
    steps = [(one.step.suite, one.step.matrix) for one in plan(pipeline).steps]
    assert steps == [("new", "wide"), ("big", "wide"), ("big", "own"), ("gpu", "")]


def test_a_workflow_comes_in_dependency_order(pipeline):
    assert [(one.step.name, one.step.needs) for one in plan(pipeline, "nightly").steps] == [
        ("wheel", ()),
        ("check", ("wheel",)),
        ("new", ("wheel",)),
        ("big-wide", ("check", "wheel")),
        ("big-own", ("check", "wheel")),
    ]


def test_choosing_in_a_workflow_keeps_the_commands_that_the_jobs_need(pipeline):
    for planned in (plan(pipeline, "nightly", "own"), plan(pipeline, "nightly", cells=["NPU_ASD_ENABLE=1"])):
        assert [one.step.name for one in planned.steps] == ["wheel", "check", "big-own"]


@pytest.mark.parametrize(
    ("cells", "count"),
    [(["device=A2"], 3), (["cann=8.3.rc1"], 1), (["cann=9,device=a3"], 2), (["device=A3", "cann=8.3"], 3)],
)
def test_choosing_by_axis(pipeline, cells, count):
    assert len(plan(pipeline, "new", cells=cells).jobs) == count


@pytest.mark.parametrize(
    ("request_", "remedy"),
    [
        (("nightyl",), "Did you mean 'nightly'"),
        (("new", "wid"), "Did you mean 'wide'"),
        (("new", "wide", ["910B3-cann9.0.0-torch2.9"]), "Did you mean '910B3-cann9.0.0-torch2.9.0'"),
        (("new", "wide", ["can=9.0.0"]), "Did you mean 'cann'"),
        (("new", "wide", ["cann=8.5.0"]), "Choose from: 8.3.RC1, 9.0.0"),
        (("new", "wide", ["cann=8.3,device=A3"]), "No cell has all of"),
    ],
)
def test_an_empty_choice_is_an_error(pipeline, request_, remedy):
    with pytest.raises(UsageError, match=remedy):
        plan(pipeline, *request_)


def test_too_many_jobs_are_refused(loaded):
    values = list(range(90))
    suites = ", ".join(f"s{number}: {{tests: tests}}" for number in range(3))
    pipeline = loaded(
        f"version: 1\nsuites: {{{suites}}}\nmatrices: {{m: {{axes: {{A: {values}, B: {values}}}}}}}"
    )
    with pytest.raises(UsageError, match="24,300 jobs"):
        plan(pipeline, matrix="m")
