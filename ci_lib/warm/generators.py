"""Random generators that nobody has seeded. Each new interpreter would draw its own seed, so each fork does."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ci_lib.warm import hidden, known_reads, watching

_unseeded: weakref.WeakKeyDictionary[random.Random, object] = weakref.WeakKeyDictionary()  # with their states
_has_drawn = False  # from one that has since gone, or been seeded


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Note the generators that are made meanwhile."""
    seed = random.Random.seed
    kept: list[random.Random] = []  # one that is used and dropped at once must still be seen

    def noted_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        global _has_drawn
        _has_drawn |= self in _unseeded and _unseeded.pop(self) != _state(self)
        seed(self, a, version)
        # `tempfile` makes a new one in each process by itself.
        if a is None and watching.module_of(sys._getframe(2)) != "tempfile":
            _unseeded[self] = _state(self)
            kept.append(self)

    with watching.replaced(random.Random, "seed", noted_seed):
        yield


def has_drawn() -> bool:
    """Say whether an unseeded generator has been used since the last `forget_draws`."""
    harmless = [_find(module, path) for module, path in known_reads.GENERATORS]
    states = ((generator, state) for generator, state in _unseeded.items() if generator not in harmless)
    return _has_drawn or any(_state(generator) != state for generator, state in states)


def _find(module: str, path: str) -> Any:
    found = hidden.loaded(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def forget_draws() -> None:
    global _has_drawn
    _has_drawn = False
    _unseeded.update({generator: _state(generator) for generator in list(_unseeded)})


def reseed_own() -> None:
    for generator in list(_unseeded):
        generator.seed()
    # sympy tells the nameless symbols of two processes apart by a number that it draws on import.
    if (dummy := _find("sympy.core.symbol", "Dummy")) and hasattr(dummy, "_base_dummy_index"):
        dummy._base_dummy_index = random.Random().randint(10**6, 9 * 10**6)
    forget_draws()


def global_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    with contextlib.suppress(AttributeError):  # they may be in the middle of their import
        if numpy := hidden.loaded("numpy.random"):
            states["numpy"] = numpy.get_state()[1].tobytes(), numpy.get_state()[2]
        if torch := hidden.loaded("torch"):
            states["torch"] = torch.default_generator.get_state()[:64].tolist()
    return states


def reseed_all() -> None:
    """Python's global generator is reseeded by any fork."""
    reseed_own()
    with contextlib.suppress(AttributeError):
        if numpy := hidden.loaded("numpy.random"):
            numpy.seed()
        if torch := hidden.loaded("torch"):
            torch.default_generator.seed()


def _state(generator: random.Random) -> object:
    return random.Random.getstate(generator)
