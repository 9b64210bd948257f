"""Bounding and wording of the texts that go into verdicts."""

from __future__ import annotations

import signal


def clip(text: str, limit: int) -> str:
    """Keep at most about `limit` characters. Most of them come from the end, where the cause usually is."""
    if len(text) <= limit:
        return text
    head = limit // 4
    return f"{text[:head]}\n[... {len(text) - limit} characters left out ...]\n{text[len(text) - limit + head :]}"


def headline(text: str, limit: int = 400) -> str:
    """Return the first line that says something."""
    line = text.lstrip()[: limit + 1].partition("\n")[0].rstrip()
    return line if len(line) <= limit else line[:limit] + "..."


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(code: int) -> str:
    """Put an exit status into words. A negative one means a signal, as in `subprocess`."""
    return f"killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
