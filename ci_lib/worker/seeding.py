"""The run's seed, in Python's, NumPy's and torch's generators."""

from __future__ import annotations

import random
import sys


class Seeder:
    """All ranks import the tests under one seed, so that they collect the same. Then each gets its own:
    ranks that drew the same "random" tensors would pass a broadcast test without a broadcast.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._ours = set(self._fingerprints())
        self.seed_rank(0)
        self._marks = self._fingerprints()

    def spare_what_the_tests_seeded(self) -> None:
        now = self._fingerprints()
        self._ours -= {name for name, mark in self._marks.items() if now[name] != mark}

    def seed_rank(self, rank: int) -> None:
        seed = (self._seed + rank) % 2**32
        if "random" in self._ours:
            random.seed(seed)
        if "numpy.random" in self._ours:
            sys.modules["numpy.random"].seed(seed)
        if "torch" in self._ours:
            sys.modules["torch"].default_generator.manual_seed(seed)

    def seed_device(self, device_type: str, rank: int) -> None:
        torch, seed = sys.modules["torch"], (self._seed + rank) % 2**32
        if device_type != "cpu" and torch.initial_seed() == seed:  # or else the tests have their own
            getattr(torch, device_type).manual_seed(seed)

    def _fingerprints(self) -> dict[str, object]:
        """These change with a new seed. Drawing numbers may change them too, which does no harm."""
        marks: dict[str, object] = {"random": random.getstate()[1][:-1]}
        if numpy := sys.modules.get("numpy.random"):
            marks["numpy.random"] = numpy.get_state()[1].tobytes()
        if torch := sys.modules.get("torch"):
            marks["torch"] = torch.initial_seed()
        return marks
