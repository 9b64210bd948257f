"""Logs an image job in to its registries, with the credentials that its variables hold."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ci_lib.model.errors import UsageError
from ci_lib.platforms.variables import registry_logins


@contextlib.contextmanager
def logged_in() -> Iterator[None]:
    """Give Docker and BuildKit a configuration of the job's own, so that no login stays on the runner."""
    given, logins = registry_logins(os.environ)
    try:
        config = json.loads(given)
        for registry, login in logins.items():
            config.setdefault("auths", {}).setdefault(
                registry, {"auth": base64.b64encode(login.encode()).decode()}
            )
    except (ValueError, AttributeError):
        raise UsageError(
            'DOCKER_AUTH_CONFIG must be JSON like {"auths": {...}}. Correct the variable.'
        ) from None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        os.environ["DOCKER_CONFIG"] = folder
        yield
