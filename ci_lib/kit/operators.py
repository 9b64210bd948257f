"""Which operators a block ran, according to torch's profiler."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


def assert_operators(*, ran: Iterable[str] = (), not_ran: Iterable[str] = ()) -> _Watch:
    """Return a context whose block must run all of `ran`, none of `not_ran`, and at least one operator."""
    watch = _Watch(_names(ran), _names(not_ran))
    if not watch.wanted and not watch.banned:
        raise ValueError('Name at least one operator, as in assert_operators(ran=["aten::mm"]).')
    return watch


class _Watch:
    def __init__(self, wanted: list[str], banned: list[str]) -> None:
        self.wanted, self.banned = wanted, banned

    def __enter__(self) -> None:
        self._profile = torch.autograd.profiler.profile()
        self._profile.__enter__()

    def __exit__(self, *error: Any) -> None:
        __tracebackhide__ = True
        self._profile.__exit__(*error)
        if error[0] is not None:
            return
        seen = sorted({event.name for event in self._profile.function_events})
        if not seen:
            raise AssertionError("The profile is empty: the block ran no operator, so it proves nothing.")
        known = {spelling for name in seen for spelling in _spellings(name)}
        faults = [f"{name} did not run" for name in self.wanted if name not in known]
        faults += [f"{name} ran, and must not" for name in self.banned if name in known]
        if faults:
            raise AssertionError(f"{'; '.join(faults)}.\nThese ran: {', '.join(seen)}")


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _spellings(name: str) -> set[str]:
    """torch_npu puts `cached_` before the name of a copy that it has planned before."""
    return {name, name.rpartition("::")[2], name.removeprefix("cached_")}
