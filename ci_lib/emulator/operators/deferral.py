"""Operators that are issued behind a call which waits for its peers.

A chip queues an operator, and the host goes on. Here the host runs the operator itself, so it has to wait for the
stream first. That is harmless unless the peers, in turn, wait for something that this host has yet to issue. So once
a call has stalled the stream for a while, operators are queued after all: a trial run on zeros gives the shapes of
the results, and the stream's thread computes their values in its turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, Callable

import torch

from ci_lib.emulator import library
from ci_lib.emulator.gaps import not_emulated
from ci_lib.emulator.operators import factories
from ci_lib.emulator.operators.host_views import HostViews, tensors_in
from ci_lib.model.timers import SETTLE_SECONDS

PATIENCE = SETTLE_SECONDS / 4
_LONG_SECONDS = 1e6
NOT_QUEUED: Any = object()

# It takes the named arguments, the views to use, and the generator to draw from.
Compute = Callable[[dict[str, Any], HostViews, Any], Any]


def queue(
    operator: Any, call: dict[str, Any], written: Collection[str], device: Any, compute: Compute
) -> Any:
    """Return the operator's results, whose values are still to come. Or else wait, and return NOT_QUEUED."""
    if _makes_a_chip_wait(operator, call):
        library.begin_operator()
        return NOT_QUEUED
    generator = call.get("generator") or torch.npu.default_generators[device.index]
    replay = _Replay(generator)
    with contextlib.suppress(Exception):  # the real values will show whether the call itself is wrong
        if not _uses_the_cpus_generator(operator):
            result = compute(call, _Zeros(device), generator)
            library.queue_operator(_later(operator, call, written, result, device, compute, replay))
            return result
    generator.set_offset(replay.get_offset())
    # No chip would wait here. A wait with a limit is never taken for a part of a deadlock.
    while not library.begin_operator(_LONG_SECONDS):
        pass
    return NOT_QUEUED


def _makes_a_chip_wait(operator: Any, call: dict[str, Any]) -> bool:
    """The host needs a value or a shape from such an operator. Indices decide a shape only if they are masks."""
    if "indices" in call and isinstance(call["indices"], (list, tuple)):
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(call["indices"]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


def _uses_the_cpus_generator(operator: Any) -> bool:
    """It borrows that generator, which another thread must not do while the program runs."""
    takes_one = any(argument.name == "generator" for argument in operator._schema.arguments)
    return torch.Tag.nondeterministic_seeded in operator.tags and not takes_one


def _later(
    operator: Any,
    call: dict[str, Any],
    written: Collection[str],
    result: Any,
    device: Any,
    compute: Compute,
    generator: _Replay,
) -> Callable[[], None]:
    """The function holds only CPU views, so the device's memory is freed and reused as it would be on a chip."""
    views, is_inference = HostViews(device), torch.is_inference_mode_enabled()
    on_host = {name: views.to_host(_kept(value), name in written) for name, value in call.items()}
    targets = [views.to_host(value, False) for value in _leaves(result)]

    def run() -> None:
        with torch.inference_mode(is_inference), torch.no_grad():
            values = list(_leaves(compute(on_host, _AsTheyAre(device), generator)))
            if list(map(_form, values)) != list(map(_form, targets)):
                not_emulated(f"{operator} behind a pending call")
            for target, value in zip(tensors_in(targets), tensors_in(values)):
                if target.data_ptr() != value.data_ptr():
                    target.copy_(value)

    return run


def _kept(value: Any) -> Any:
    """A chip reads a tensor of the host when the operator is issued."""
    if isinstance(value, (list, tuple)):
        return [_kept(element) for element in value]
    return value.clone() if isinstance(value, torch.Tensor) and value.is_cpu else value


def _leaves(result: Any) -> Iterator[Any]:
    if isinstance(result, (list, tuple)):
        for element in result:
            yield from _leaves(element)
    else:
        yield result


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


class _Zeros(HostViews):
    """Nothing is read from the device or written to it, but results are allocated and outputs resized."""

    def _view(self, tensor: Any) -> Any:
        return factories.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")


class _AsTheyAre(HostViews):
    def to_device(self, result: Any) -> Any:
        return result


class _Replay:
    """Gives the numbers that the generator had next when the operator was issued."""

    def __init__(self, generator: Any) -> None:
        self.device, self._seed, self._offset = (
            generator.device,
            generator.initial_seed(),
            generator.get_offset(),
        )

    def initial_seed(self) -> int:
        return int(self._seed)

    def get_offset(self) -> int:
        return int(self._offset)

    def set_offset(self, offset: int) -> None:
        self._offset = offset
