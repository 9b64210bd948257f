"""This brings a Python process under its gang's watch, at next to no cost until it needs watching."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from ci_lib.imports import patch_table
from ci_lib.imports.after_import import call_after_import
from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import (
    ACCESSES_VARIABLE,
    INPUTS_VARIABLE,
    LEASE_VARIABLE,
)
from ci_lib.warm import startup

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_PATCHES = {row.module: row for row in patch_table.TABLE if row.patch}


def install() -> None:
    startup.take_own_hash_seed()
    gang_env.note()
    if ACCESSES_VARIABLE in os.environ:
        importlib.import_module("ci_lib.worker.accesses").watch(os.environ[ACCESSES_VARIABLE])
    if INPUTS_VARIABLE in os.environ:
        gang_env.recorder = importlib.import_module("ci_lib.selection.tracing.tracer")
        gang_env.recorder.install(os.environ[INPUTS_VARIABLE])
    gang_env.record_stacks(on_crash=False)
    watch_if_ranked()
    keep_to_lease(dict(os.environ))
    imported = [sys.modules[name] for name in _PATCHES if name in sys.modules]
    call_after_import(_PATCHES, _patch)
    startup.install(
        on_parent=_begin_parent,
        on_environment=keep_to_lease,
        on_program=_begin_program,
        on_late_conflict=_report_conflict,
    )
    for module in imported:
        _patch(module)


def _begin_parent() -> None:
    gang_env.stop_recording_stacks()
    if gang_env.recorder:
        gang_env.recorder.run_no_tests()


def _begin_program(words: Sequence[str]) -> None:
    gang_env.record_stacks(on_crash=False)
    watch_if_ranked()
    gang_env.note_outputs()
    if gang_env.recorder:
        gang_env.recorder.begin_program(words)


def _report_conflict(why: str) -> None:
    importlib.import_module("ci_lib.children.ledger").report_conflict(why)


def watch_if_ranked() -> None:
    """A launcher's rank may fail before it has joined its group."""
    rank, show = os.environ.get("RANK", ""), sys.excepthook

    def report_and_show(kind: Any, error: BaseException, frames: Any) -> None:
        with contextlib.suppress(Exception):
            importlib.import_module("ci_lib.children.patches.programs").report_exception(error, int(rank))
        show(kind, error, frames)

    if rank.isdecimal() and "WORLD_SIZE" in os.environ:
        sys.excepthook = report_and_show


def keep_to_lease(env: dict[str, str]) -> None:
    """Call this at a program's start."""
    if LEASE_VARIABLE in env:
        importlib.import_module("ci_lib.worker.patches.device_masks").begin_program(env)


def _patch(module: ModuleType) -> None:
    """Whatever goes wrong here, the user's import must go on."""
    dependency = _PATCHES[module.__name__]
    file, function = dependency.patch.rsplit(".", 1)
    if not getattr(module, "is_available", lambda: True)():  # a torch without distributed support
        return
    try:
        if missing := dependency.missing_from(module):
            gang_env.complain(dependency.complaint(f"{', '.join(missing)} is missing"), dependency.is_vital)
        else:
            getattr(importlib.import_module(f"ci_lib.{file}"), function)(module)
    except Exception as error:
        gang_env.complain(dependency.complaint(repr(error)), dependency.is_vital)
