"""Guesses from the source whether a session has marked tests. A wrong guess costs time, and changes no verdict.

Every pytest session imports this, so it imports next to nothing.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from ci_lib.imports import sources

_MARKER = re.compile(r"\bmark\.(ranks|trains_like)\b")
_TAKES_WORLD = re.compile(r"\bdef test\w*\([^)]*\bworld\s*[,:)]")
_OWN_WORLD = re.compile(r"\bdef world\(|[\"']world[\"']")
_MOST_FILES = 200


def has_marked_tests(paths: Sequence[str], root: str) -> bool:
    """Say whether each test file that the paths name seems to have some."""
    places = dict.fromkeys(os.path.abspath(path.partition("::")[0]) for path in paths)
    found = (file for place in places if os.path.exists(place) for file in sources.test_files(place))
    try:
        files = itertools.islice(found, _MOST_FILES)
        first = next(files, None)
        return first is not None and all(
            _seems_marked(file, root) for file in itertools.chain([first], files)
        )
    except OSError:
        return False


def _seems_marked(file: str, root: str) -> bool:
    source = sources.read(file)
    if _MARKER.search(source):
        return True
    texts = itertools.chain([source], map(sources.read, sources.conftests_above(file, root)))
    return bool(_TAKES_WORLD.search(source)) and not any(map(_OWN_WORLD.search, texts))
