"""Activates the emulator when torch_npu has been imported. `sitecustomize` installs this in emulated processes."""

from __future__ import annotations

from types import ModuleType

from ci_lib.imports.after_import import call_after_import


def install() -> None:
    call_after_import({"torch_npu"}, _activate)


def _activate(torch_npu: ModuleType) -> None:
    from ci_lib.emulator.activation import activate

    activate(torch_npu)
