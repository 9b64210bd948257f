"""`ci-lib build`: builds or pulls the images of a plan."""

from __future__ import annotations

import argparse
import contextlib
import platform
import sys
from pathlib import Path

from ci_lib.containers import building, engine, images
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.host import executor_choice
from ci_lib.model.errors import CiLibError, Exit, UsageError, worst_exit
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.pipeline import default_job, load, plan
from ci_lib.platforms.registry_login import logged_in

_OWN_ARCH = "arm64" if platform.machine() in ("aarch64", "arm64") else "amd64"


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    registry = images.registry_of(pipeline)
    if args.push and not registry:
        raise UsageError("--push needs a registry. Set `registry` in the pipeline, or CI_LIB_REGISTRY.")
    planned = plan(pipeline, args.name, args.matrix, args.cell or ())
    jobs = [_as_it_would_run(pipeline, job, args.device) for job in planned.all_jobs if job.runs]
    if not any(job.image for job in jobs):
        print("No job of this plan runs in an image here. --matrix names cells that do.")
        return Exit.PASSED
    stop, codes = Cancellation(), []
    try:
        with stop.on_signals(), contextlib.ExitStack() as stack:
            if args.log_in:
                stack.enter_context(logged_in())
            api = None if args.push and building.uses_buildctl() else stack.enter_context(engine.connect())
            arch = args.arch or (engine.architecture(api) if api else _OWN_ARCH)
            wanted = [
                images.image_for_cell(pipeline.root, job.image, job.axes, arch, registry)
                for job in jobs
                if job.image
            ]
            for image in {image.name: image for image in wanted}.values():
                codes.append(_provide(api, image, push=args.push and image.recipe is not None))
    except Cancelled:
        assert stop.fault
        return stop.fault.exit_code
    return worst_exit(codes)


def _as_it_would_run(pipeline: Pipeline, job: PlannedJob, device: str | None) -> PlannedJob:
    if job.cell or not job.hosted.default:
        return job
    if device:
        return default_job(pipeline, job.suite, device)
    return executor_choice.with_default_cell(pipeline, job, job.hosted.suite.backend) or job


def _provide(api: engine.Api | None, image: images.CellImage, push: bool) -> int:
    """One image that fails does not keep the others from being built."""
    if api is None:
        progress = images.publish_with_buildctl(image)
    else:
        progress = images.publish(api, image) if push else images.refresh(api, image)
    try:
        for line in progress:
            print(line, flush=True)
    except CiLibError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    print(f"ready: {image.remote if push else image.name}", flush=True)
    return Exit.PASSED
