"""A race as a headline, and its usual remedy."""

from __future__ import annotations

from ci_lib.races.rules.history import HOST, Access, Kind, Use


def headline(earlier: Access, later: Access) -> str:
    verb = "frees" if later.use.kind is Kind.FREE else "writes" if later.is_write else "reads"
    memory = "reused memory" if _is_reused(earlier, later) else "memory"
    doing = "writing" if earlier.is_write else "reading"
    is_plain = earlier.use.kind is not Kind.CALL and later.use.stream != HOST
    where = " on another stream" if is_plain else ""
    return f"race: {named(later.use)} {verb} {memory} that {named(earlier.use)} may still be {doing}{where}"


def remedy(earlier: Access, later: Access) -> str:
    if earlier.use.kind is Kind.CALL:
        stream = "" if later.use.stream == HOST else ", on the stream that uses the tensor"
        return f"Call wait() on the work of {earlier.use.name} first{stream}."
    if _is_reused(earlier, later):
        return (
            "The earlier tensor was freed, and the allocator gave its memory out again. Keep that tensor until "
            "its own stream has waited for the other one, or call record_stream() on it."
        )
    if later.use.stream == HOST:
        return (
            "Let the host wait first, with synchronize() on that stream or on an event that follows the work."
        )
    return "Put the two streams in order, with wait_stream() or with an event."


def named(use: Use) -> str:
    file, line = use.place
    name = "a copy" if use.kind is Kind.COPY else use.name
    return f"{name} ({file}:{line})" if file else name


def _is_reused(earlier: Access, later: Access) -> bool:
    if earlier.storage is None or later.use.kind is Kind.FREE:
        return False
    return earlier.storage() is None or later.storage not in (None, earlier.storage)
