"""Names for jobs and stages."""

from __future__ import annotations

from ci_lib.model.slugs import digest, slug
from ci_lib.platforms.gitlab.templates import BASE, BUILD, DIND, FIRST_STAGE, LAST_STAGE, TEST

MAX_NAME = 128 - len(" 200/200")  # what `needs` takes, less the suffix of a parallel job


class Names:
    """Hands out distinct names. Without spaces or colons, GitLab never groups two as one test suite."""

    def __init__(self) -> None:
        self._taken = {FIRST_STAGE, LAST_STAGE, BASE, BUILD, DIND, TEST}

    def take(self, *parts: str, hidden: bool = False) -> str:
        wanted = ("." if hidden else "") + "/".join(slug(part, 100) for part in parts if part)
        name = wanted
        while name in self._taken or len(name) > MAX_NAME:
            name = f"{wanted[: MAX_NAME - 9]}-{digest(name)}"
        self._taken.add(name)
        return name
