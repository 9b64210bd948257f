"""xdist's `--dist=each`, in which every worker runs every test. Some suites make those workers their ranks.

The supervisor starts the workers as one gang. Each gets what xdist would tell it about itself.
"""

from __future__ import annotations

import inspect
import json
import os
import sys
import uuid
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pytest

from ci_lib.imports import kinds
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.protocol import XdistWorker
from ci_lib.model.suite import MAX_RANKS


def specs(option: Any) -> list[str]:
    """Return one `--tx` value for each worker. There are none unless `--dist=each` is given."""
    if getattr(option, "dist", "no") != "each" or option.distload or option.numprocesses == 0:
        return []
    if option.numprocesses:
        count = option.numprocesses if isinstance(option.numprocesses, int) else len(os.sched_getaffinity(0))
        return ["popen"] * min(count, option.maxprocesses or count, MAX_RANKS + 1)
    found = []
    for spec in option.tx:
        times, _, rest = spec.partition("*")
        found += [rest] * min(int(times), MAX_RANKS + 1) if times.isdecimal() else [spec]
    return found


def workers(config: pytest.Config, given: Sequence[str]) -> tuple[XdistWorker, ...]:
    if len(given) > MAX_RANKS:
        raise UsageError(f"--dist=each asks for more than {MAX_RANKS} workers. Ask for fewer.")
    run = config.getoption("testrunuid", None) or uuid.uuid4().hex
    found = []
    for number, spec in enumerate(given):
        name, env = _settings(spec)
        name = name or f"gw{number}"
        told = {"workerid": name, "workercount": len(given), "testrunuid": run, "mainargv": sys.argv}
        node = SimpleNamespace(workerinput=told, config=config, gateway=SimpleNamespace(id=name))
        config.hook.pytest_configure_node(node=node)
        env.update(
            PYTEST_XDIST_WORKER=name, PYTEST_XDIST_WORKER_COUNT=str(len(given)), PYTEST_XDIST_TESTRUNUID=run
        )
        found.append(XdistWorker(env, json.dumps(told, default=list)))
    return tuple(found)


def become_worker(config: Any, told: dict[str, object]) -> None:
    config.workerinput, config.workeroutput = told, {}
    if coverage := config.pluginmanager.get_plugin("_cov"):  # it saves a part, as in any other session
        coverage._is_worker = lambda session: False


def output(config: Any) -> str:
    """Return what this worker has to tell the controller, or nothing if it is none."""
    if not hasattr(config, "workeroutput"):
        return ""
    return json.dumps([config.workerinput, config.workeroutput], default=str, skipkeys=True)


def report_workers_finished(config: pytest.Config, outputs: Sequence[str]) -> None:
    """Each worker has one output for each file that it ran. Libraries expect more of a node than we have."""
    others = (
        [plugin for plugin in config.pluginmanager.get_plugins() if not _is_projects(plugin)]
        if outputs
        else []
    )
    for told, said in map(json.loads, outputs):
        gateway = SimpleNamespace(id=told["workerid"])
        node = SimpleNamespace(workerinput=told, workeroutput=said, config=config, gateway=gateway)
        config.pluginmanager.subset_hook_caller("pytest_testnodedown", others)(node=node, error=None)


def _is_projects(plugin: object) -> bool:
    return kinds.is_project(
        kinds.path_of(inspect.getmodule(plugin if inspect.ismodule(plugin) else type(plugin)))
    )


def _settings(spec: str) -> tuple[str, dict[str, str]]:
    name, env = "", {}
    for key, _, value in (part.partition("=") for part in spec.split("//")):
        if key.startswith("env:"):
            env[key.removeprefix("env:")] = value
        elif key == "id":
            name = value
        elif key != "popen" and not (key == "python" and _is_this_python(value)):
            raise UsageError(
                f"ci-lib cannot honour `{key}` in --tx {spec}: it starts workers on this host, in the tests' "
                "own Python. Remove it, and name the interpreter with --python."
            )
    return name, env


def _is_this_python(name: str) -> bool:
    return name in ("python", "python3", "python{}.{}".format(*sys.version_info[:2]), sys.executable)
