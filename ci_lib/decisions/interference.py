"""Whether a test may have failed because of how we ran it, so that it deserves a run as under plain pytest."""

from __future__ import annotations

from dataclasses import dataclass

from ci_lib.model.results.records import Verdict

# What the kernel and git say where a path crosses from one mount to another.
_OF_MOUNTS = ("Invalid cross-device link", "Device or resource busy", "at filesystem boundary")


@dataclass(frozen=True)
class Circumstances:
    is_covered: bool = False  # its folder was a private view of the project's
    had_company: bool = False  # another gang was running
    shared_files: str = ""
    shared_ports: tuple[str, ...] = ()


def suspicion(verdict: Verdict, circumstances: Circumstances) -> str:
    """A reason, or nothing."""
    if not verdict.outcome.is_bad:
        return ""
    texts = [text for result in verdict.ranks for text in (result.raised, result.output)]

    def says(*signs: str) -> bool:
        return any(sign in text for sign in signs for text in texts)

    if circumstances.shared_files:
        return f"tests beside it made {circumstances.shared_files} in the project's folder"
    if circumstances.shared_ports:
        return f"tests beside it used port {circumstances.shared_ports[0]} too"
    if circumstances.had_company and says("ddress already in use"):
        return "tests beside it may have used its port"
    if circumstances.is_covered and says(*_OF_MOUNTS):
        return "it moved or removed an entry of the project's folder, which a private folder does not allow"
    if says("AF_UNIX path too long"):
        return "its TMPDIR is five characters longer than yours"
    return ""
