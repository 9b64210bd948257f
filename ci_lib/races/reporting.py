"""Tells the supervisor of a race, through the gang's ledger."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Callable
from typing import Any

from ci_lib.debugging.places import name_of
from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, check_races_file
from ci_lib.races.rules import spans, wording
from ci_lib.races.rules.history import Access, Use


def is_wanted() -> bool:
    """Outside a gang, only an emulated chip asks."""
    return GANG_VARIABLE not in gang_env.variables or os.access(check_races_file(gang_env.gang()), os.F_OK)


def report(earlier: Access, later: Access) -> None:
    from ci_lib.children import entries, ledger  # they are slow to import, and most processes never need them

    message = wording.headline(_from_root(earlier), _from_root(later))
    detail = (
        f"{_quoted('First', earlier.use)}\n{_quoted('Then', later.use)}\n{wording.remedy(earlier, later)}"
    )
    if GANG_VARIABLE in gang_env.variables:
        ledger.write(entries.Raced(os.getpid(), monotonic(), message, detail))
    else:
        _show_once(f"ci-lib: {message}\n{detail}")


def watch_resizing(torch: Any, on_free: Callable[[spans.Span], None]) -> None:
    """A storage that is resized loses its memory, whoever else holds it. No operator sees that."""
    resize = torch.UntypedStorage.resize_

    @functools.wraps(resize)
    def resize_(storage: Any, size: Any) -> Any:
        if type(size) is int and storage.device.type != "meta" and storage.nbytes() not in (0, size):
            try:
                span = spans.dense(storage.data_ptr(), storage.nbytes())
            except RuntimeError:  # it is a subclass's, and has no memory
                pass
            else:
                on_free(span)
        return resize(storage, size)

    torch.UntypedStorage.resize_ = resize_


def _from_root(access: Access) -> Access:
    file, line = access.use.place
    return access._replace(use=access.use._replace(place=(file and name_of(file), line)))


def _quoted(when: str, use: Use) -> str:
    file, line = use.place
    if not file:
        return f"{when}: {use.name}"
    return f"{name_of(file)}:{line}: {when.lower()}, {use.name}\n    {linecache.getline(file, line).strip()}"


@functools.lru_cache(maxsize=256)
def _show_once(text: str) -> None:
    print(text, file=sys.stderr)
