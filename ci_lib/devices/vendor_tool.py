"""Runs a vendor's tool as a child with a deadline. On a sick driver such tools hang or babble."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, TypeVar

from ci_lib.model.errors import InfrastructureError, UsageError

T = TypeVar("T")

TIMEOUT_VARIABLE = "CI_LIB_PROBE_TIMEOUT"
_DEFAULT_TIMEOUT = 30.0  # npu-smi takes several seconds on a loaded host with 16 chips
_REMEDY = "Check the driver by running that command yourself. To test on the CPU, use the gloo backend."


@dataclass(frozen=True)
class Reply:
    command: str
    status: int
    text: str  # both streams

    def read(self, parse: Callable[[str], T]) -> T:
        """Raise InfrastructureError if the tool failed, or if `parse` raises ValueError."""
        if self.status:
            how = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with {self.status}"
            raise self.error(f"`{self.command}` {how}. {_REMEDY}")
        try:
            return parse(self.text)
        except ValueError as error:
            raise self.error(f"Cannot read the output of `{self.command}`: {error}. {_REMEDY}") from None

    def error(self, message: str) -> InfrastructureError:
        printable = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in self.text[:800])
        said = f"It printed:\n{printable.rstrip()}" if printable.strip() else "It printed nothing."
        return InfrastructureError(f"{message} {said}")


def find_tool(name: str, places: Sequence[str]) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(places))


def run_tool(*argv: str) -> Reply:
    command, timeout = " ".join(argv), _timeout()
    try:
        child = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise InfrastructureError(f"Cannot start `{command}`: {error.strerror}. {_REMEDY}") from None
    try:
        output, _ = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise InfrastructureError(
            f"`{command}` gave no answer in {timeout:g} s. If it is only slow, raise {TIMEOUT_VARIABLE}. "
            + _REMEDY
        ) from None
    finally:
        if child.returncode is None:
            _abandon(child)
    return Reply(command, child.returncode, output.decode(errors="replace"))


def _abandon(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    if child.stdout:
        child.stdout.close()
    # A process stuck inside the driver outlives even SIGKILL.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=1)


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to a number of seconds, like 60.")
