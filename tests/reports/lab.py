"""Make up twelve nights of a lab with 18 cells. `python -m tests.reports.lab` draws docs/report.png from them."""

import hashlib
import itertools
import random
import tempfile
from dataclasses import replace
from pathlib import Path

from ci_lib.cli import main
from ci_lib.model.results.comparisons import Comparison, Gap, as_property
from ci_lib.model.results.memory import PeakMemory
from tests.reports.nights import chromium, failed, passed, skipped, timed, write_job
from tests.support import REPOSITORY

AXES = {"device": ("A2", "A3"), "cann": ("8.5.0", "9.0.0", "9.1.0"), "torch": ("2.7.1", "2.9.0", "2.10.0")}
CELLS = [dict(zip(AXES, values)) for values in itertools.product(*AXES.values())]
TONIGHT = 11
COMMITS = [hashlib.sha1(bytes([night])).hexdigest() for night in range(TONIGHT + 1)]

SPREAD_TO = {"device": "A3", "cann": "9.0.0", "torch": "2.9.0"}
KILLED = {"device": "A2", "cann": "8.5.0", "torch": "2.9.0"}


def fails_if(condition, test, message):
    return failed(test, message) if condition else passed(test)


def operators(axes):
    """Over a hundred tests have always failed with one torch, and they come first in the results."""
    return [
        fails_if(
            axes["torch"] == "2.10.0", f"test_ops.py::test_op[{number}]", "NotImplementedError: no kernel"
        )
        for number in range(105)
    ]


def collectives(night, axes):
    is_tonight = night == TONIGHT
    verdicts = [
        *(passed(f"test_comm.py::test_all_reduce[{size}]") for size in range(4)),
        fails_if(
            is_tonight and (axes["device"], axes["cann"]) == ("A3", "9.1.0"),
            "test_comm.py::test_reduce_scatter[bfloat16]",
            "AssertionError: Tensor-likes are not close!",
        ),
        fails_if(
            (night >= 4 and axes["cann"] == "8.5.0") or (is_tonight and axes == SPREAD_TO),
            "test_comm.py::test_all_to_all",
            "RuntimeError: HCCL error, error code is 19",
        ),
        fails_if(not is_tonight and axes["torch"] == "2.7.1", "test_comm.py::test_barrier", "TimeoutError"),
        timed("test_comm.py::test_send", 0.00116 if is_tonight and axes == CELLS[0] else 0.001, 0.001),
    ]
    if is_tonight and axes == CELLS[4]:
        verdicts += [
            failed("test_comm.py::test_gather", "OSError: busy"),
            passed("test_comm.py::test_gather", attempt=2),
        ]
    return verdicts


def latency(night, axes):
    """One timing has been 90% slower on A3 for three nights. The others only vary a little."""
    noise = random.Random(f"{night} {axes}")
    slowdowns = {"test_all_gather": 1.9 if night >= 9 and axes["device"] == "A3" else 1}
    return [
        timed(f"test_latency.py::{test}", 0.002 * slowdowns.get(test, 1) * noise.uniform(0.98, 1.02), 0.002)
        for test in ("test_all_reduce", "test_broadcast", "test_all_gather")
    ]


def trained(test, step=None, tensor="", pace=1.0):
    """From `step` on, the difference grows by `pace` with each step."""
    noise = random.Random(test)
    gaps = tuple(
        Gap(
            number,
            3e-3 * pace ** (number - step) if step and number >= step else noise.uniform(2e-7, 6e-7),
            4e-6 * 1.1**number,
        )
        for number in range(1, 21)
    )
    properties = as_property(Comparison("1 rank", gaps, step, tensor))
    message = f"step {step}: the gradient of {tensor} differs from 1 rank"
    return failed(test, message, properties=properties) if step else passed(test, properties=properties)


def training(night, axes):
    """One layout goes wrong with the newest CANN. Another has needed more memory on rank 1 for two nights."""
    noise = random.Random(f"{night} {axes}")
    devices = (900, 1400 if night >= TONIGHT - 1 else 900)
    memory = (
        PeakMemory(rank, noise.randint(200, 230) << 20, size << 20) for rank, size in enumerate(devices)
    )
    parts = (7, "layers.3.norm.weight", 1.3) if axes["cann"] == "9.1.0" else ()
    return [
        trained("test_train.py::test_tensor_parallel", *parts),
        replace(trained("test_train.py::test_fsdp"), memory=tuple(memory)),
    ]


def write_nights(base):
    """Report each night as a pipeline does, and return the report's folder."""
    out = base / "ci-report"
    for night, commit in enumerate(COMMITS):
        results, header = (
            base / f"ci-results {night}",
            {"run": str(4200 + night), "day": night, "commit": commit},
        )
        for axes in CELLS[3:6]:
            write_job(results, operators(axes), axes, suite="operators", **header)
        for axes in CELLS:
            is_finished = night < TONIGHT or axes != KILLED
            folder = write_job(
                results,
                collectives(night, axes),
                axes,
                suite="collectives",
                is_finished=is_finished,
                **header,
            )
            (folder / "logs").mkdir(exist_ok=True)
            (folder / "logs/rank1.log").write_text(f"all that rank 1 of {folder.name} wrote")
            write_job(results, latency(night, axes), axes, suite="latency", **header)
        for axes in CELLS[:9:3]:
            write_job(results, training(night, axes), axes, suite="training", **header)
        write_job(results, [skipped("wide")], suite="wide", **header)
        main(["report", str(results), "--out", str(out), "--previous", str(out / "report.json")])
    return out


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 1000})
        page.goto((write_nights(Path(scratch)) / "report.html").as_uri())
        page.screenshot(path=REPOSITORY / "docs/report.png")
