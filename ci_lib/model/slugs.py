"""Users' text as the name of a folder or a job."""

from __future__ import annotations

import hashlib
import re


def slug(text: str, limit: int) -> str:
    """Keep letters of any script, digits and `_.+-`, in at most `limit` bytes. Two texts may get one slug."""
    safe = re.sub(r"[^\w.+-]+", "-", text).strip(".-")
    if safe and len(safe.encode()) <= limit:
        return safe
    return f"{safe.encode()[: limit - 9].decode(errors='ignore')}-{digest(text)}".lstrip("-")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
