"""Takes a job's secrets out of its events and its logs."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from ci_lib.execution import Executor
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import atomic
from ci_lib.model.errors import CiLibError
from ci_lib.model.events import Described, Event
from ci_lib.model.import_log import Learned
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.secrets import Secrets

_CHUNK = 1 << 20
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def without_logins(text: str) -> str:
    """Return the text with the user and the password of each URL hidden."""
    return _LOGIN.sub("****", text)


def run_redacted(
    secrets: Secrets, executor: Executor, spec: JobSpec, stop: Cancellation
) -> Generator[Event, None, None]:
    only, durations, passes = secrets.reveal((spec.only, spec.durations, spec.passes))
    try:
        for event in executor(replace(spec, only=only, durations=durations, passes=passes), stop):
            # Those two hold no text of the tests', only versions and the names of modules.
            yield event if isinstance(event, (Described, Learned)) else secrets.hide(event)
    except CiLibError as error:
        error.args = secrets.hide(error.args)
        raise
    finally:
        redact_logs(secrets, spec.results)


def redact_logs(secrets: Secrets, results: str) -> None:
    """Ranks write straight to their logs, so those can be cleaned only afterwards."""
    for log in (*Path(results).glob("*.log"), *Path(results).glob("logs/**/*")) if secrets else ():
        if log.is_file() and any(has_changed for _, has_changed in _redacted_chunks(secrets, log)):
            try:
                with atomic.replacing(log) as draft:
                    draft.writelines(chunk for chunk, _ in _redacted_chunks(secrets, log))
            except OSError:  # on a full disk the log must go, or CI would upload it as it is
                log.unlink()
                raise


def _redacted_chunks(secrets: Secrets, log: Path) -> Iterator[tuple[bytes, bool]]:
    """The end of each chunk is read again with the next one, since a secret may lie in both."""
    overlap, rest = 4 * secrets.longest, b""  # a character has up to four bytes
    with log.open("rb") as file:
        while chunk := file.read(_CHUNK):
            redacted = secrets.hide_bytes(rest + chunk)
            yield redacted[:-overlap], redacted != rest + chunk
            rest = redacted[-overlap:]
    yield rest, False
