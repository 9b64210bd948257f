"""The run's seed, in Python's, NumPy's and torch's generators."""

from __future__ import annotations

import contextlib
import functools
import random  # noqa: F401
import sys
from collections.abc import Callable
from typing import Any

from ci_lib.warm import warm_start

# How to seed each, and a mark that changes with a new seed. Drawing may change it too, which does no harm.
_GENERATORS: dict[str, tuple[Callable[[Any, int], object], Callable[[Any], object]]] = {
    "random": (lambda module, seed: module.seed(seed), lambda module: module.getstate()[1][:-1]),
    "numpy.random": (lambda module, seed: module.seed(seed), lambda module: module.get_state()[1].tobytes()),
    "torch": (
        lambda module, seed: module.default_generator.manual_seed(seed),
        lambda module: module.initial_seed(),
    ),
}


class Seeder:
    """All ranks import the tests under one seed, so that they collect the same. Then each gets its own:
    ranks that drew the same "random" tensors would pass a broadcast test without a broadcast.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._marks: dict[str, object] = {}  # by generator, for those that the tests have not seeded
        self._modules: dict[str, Any] = {}  # a test may take them out of `sys.modules`
        self.is_seeded_by_tests = False
        for name in _GENERATORS:
            warm_start.when_loaded(name, functools.partial(self._take_over, name))

    def _take_over(self, name: str, module: Any) -> None:
        seed, mark = _GENERATORS[name]
        with contextlib.suppress(AttributeError):  # the tests have put a stand-in there
            seed(module, self._seed % 2**32)
            self._marks[name], self._modules[name] = mark(module), module

    def spare_what_the_tests_seeded(self) -> None:
        for name, mark in list(self._marks.items()):
            if _GENERATORS[name][1](self._modules[name]) != mark:
                del self._marks[name]
                self.is_seeded_by_tests = True

    def use(self, seed: int, rank: int) -> None:
        """Take another seed than the run's."""
        self._seed = seed
        self.seed_rank(rank)

    def seed_rank(self, rank: int) -> None:
        for name in self._marks:
            _GENERATORS[name][0](self._modules[name], (self._seed + rank) % 2**32)

    def seed_device(self, device_type: str, rank: int) -> None:
        torch, seed = sys.modules["torch"], (self._seed + rank) % 2**32
        if device_type != "cpu" and torch.initial_seed() == seed:  # or else the tests have their own
            getattr(torch, device_type).manual_seed(seed)
