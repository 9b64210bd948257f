"""The parts of source files that a test uses: those that ran, and all that they mention.

A use is a part's key, which then means that part of any file, or `PATH:KEY` for one file's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set

from ci_lib.decisions.selection.keys import OWN
from ci_lib.decisions.selection.outline import Outline


def use_of(path: str, key: str) -> str:
    return f"{path}{OWN}{key}"


class Sources:
    def __init__(self) -> None:
        self.outlines: dict[str, Outline] = {}
        self._paths_with: defaultdict[str, list[str]] = defaultdict(list)  # by key

    def add(self, path: str, outline: Outline) -> None:
        self.outlines[path] = outline
        for key in outline.digests:
            self._paths_with[key].append(path)

    def further_uses(
        self, direct: Iterable[str], known: Set[str], loaded: Set[str], new: Collection[str]
    ) -> set[str]:
        """All that `direct` leads to in the `loaded` files, besides `known`, which was found without the `new` ones."""
        found: set[str] = set()
        waiting = list(direct)
        waiting += (use_of(path, key) for path in new for key in self.outlines[path].digests if key in known)
        while waiting:
            use = waiting.pop()
            if use in found or use in known:
                continue
            found.add(use)
            path, _, key = use.rpartition(OWN)
            if not path:
                waiting += (use_of(one, key) for one in self._paths_with.get(key, ()) if one in loaded)
            elif path in self.outlines and key in self.outlines[path].digests:
                waiting += (path + one if one[0] == OWN else one for one in self.outlines[path].mentions(key))
        return found


def changed_keys(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Of two tables of digests. The narrowest come first, since they explain the most."""
    return sorted(
        {key for key, _ in before.items() ^ now.items()}, key=lambda key: (" " in key, "." in key, key)
    )
