"""Packs tables into blobs, each named by its digest, so that damage shows and equal ones are stored once."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from ci_lib.model.passes import Blob


class Damaged(Exception):
    """A blob is missing, or is not what its id says."""


class Blobs:
    def __init__(self, stored: Mapping[str, Blob]) -> None:
        self._all = dict(stored)
        self._unpacked: dict[str, Any] = {}
        self._new: dict[str, Blob] = {}

    def put(self, value: object, needs: Iterable[str] = ()) -> str:
        data = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
        name = _id_of(data)
        if name not in self._unpacked:  # a stored one is written again, which mends it and shows its use
            self._unpacked[name] = value
            self._new[name] = Blob(base64.b64encode(zlib.compress(data)).decode(), tuple(sorted(set(needs))))
        return name

    def get(self, name: str) -> Any:
        if name in self._unpacked:
            return self._unpacked[name]
        try:
            data = zlib.decompress(base64.b64decode(self._all[name].content))
        except (KeyError, ValueError, zlib.error):
            raise Damaged from None
        if _id_of(data) != name:
            raise Damaged
        return json.loads(data)

    def take_new(self) -> dict[str, Blob]:
        new, self._new = self._new, {}
        return new


def _id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
