"""Notices a tensor that loses its memory while a call is pending on it, as by `tensor.data = ...`.

A backend holds the tensor for the time of the call, but that does not hold its storage.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ci_lib.races.rules.history import Access, Kind, Use
from ci_lib.races.users_line import users_line

_MOST_WATCHED = 64  # the latest, since each wait looks at them all


class Loans:
    def __init__(
        self, torch: Any, is_pending: Callable[[Use], bool], on_loss: Callable[[Access, Access], None]
    ) -> None:
        self._weak_tensor, self._is_pending, self._on_loss = torch._C._WeakTensorRef, is_pending, on_loss
        self._watched: deque[tuple[Use, Any]] = deque(maxlen=_MOST_WATCHED)

    def add(self, tensor: Any, access: Access) -> None:
        if (storage := access.storage()) is not None:
            on_freed = functools.partial(self._on_freed, self._weak_tensor(tensor), access)
            self._watched.append((access.use, weakref.ref(storage, on_freed)))

    def drop_ended(self) -> None:
        """This must follow each wait, since torch refuses to swap a tensor that has a weak reference."""
        if self._watched:
            kept = [loan for loan in tuple(self._watched) if self._is_pending(loan[0])]
            self._watched = deque(kept, _MOST_WATCHED)

    def _on_freed(self, tensor: Any, access: Access, _storage: Any) -> None:
        if not tensor.expired() and self._is_pending(access.use):
            self._on_loss(
                access, Access(access.span, True, Use(Kind.FREE, "replacing a tensor's data", users_line()))
            )
