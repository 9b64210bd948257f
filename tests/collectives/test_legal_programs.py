"""Generated programs that a real backend runs to the right result raise no alarm."""

import shutil

import pytest

from tests.supervisor.test_samples import SAMPLES

QUICK, MANY, PER_RUN = 4, 204, 20
RUNS = [
    pytest.param(range(QUICK), marks=pytest.mark.slow, id="quick"),
    *(
        pytest.param(range(first, first + PER_RUN), marks=pytest.mark.exhaustive, id=f"from-{first}")
        for first in range(QUICK, MANY, PER_RUN)
    ),
]


@pytest.mark.parametrize("seeds", RUNS)
@pytest.mark.parametrize("backend", ["gloo", "hccl"])
def test_only_the_spoiled_program_fails(project, request, backend, seeds):
    if backend == "hccl":
        request.getfixturevalue("npus")(chips=3)
    shutil.copy(SAMPLES / "legal_programs.py", project.folder)
    env = {"SEEDS": " ".join(map(str, [*seeds, "spoiled"])), "SPOILED": "spoiled"}
    ran = project.run("test", "legal_programs.py", "--backend", backend, "--timeout", "120", env=env)
    assert ran.cases["test_program[spoiled]"].message.startswith("rank 1 differs in the reduce op")
    legal = {name: outcome for name, outcome in ran.outcomes.items() if "spoiled" not in name}
    assert legal == {f"test_program[{seed}]": "passed" for seed in seeds}, ran.output
