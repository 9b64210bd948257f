"""Where a lab gets its base images and packages. None of it changes a tag, and no secret leaves here."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ci_lib.execution.redaction import without_logins
from ci_lib.model.errors import UsageError

_PIP = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_NO_INDEX")
# Docker gives these to every build, and keeps them out of its history.
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_LOGIN_IN_SETTING = re.compile(r"(?:(?<!\S)|(?<=://))([^/\s]+)@")  # a proxy may be named with no scheme


@dataclass(frozen=True)
class Mirrors:
    arguments: dict[str, str]
    files: dict[str, Path]  # to add to the context
    network: str | None

    @property
    def secrets(self) -> set[str]:
        """Return the password of each URL, or its user where that is a token."""
        found = {
            login.split(":", 1)[-1] for login in _LOGIN_IN_SETTING.findall(" ".join(self.arguments.values()))
        }
        return {spelling for secret in found if secret for spelling in (secret, unquote(secret))}

    @property
    def public_arguments(self) -> dict[str, str]:
        return {name: _LOGIN_IN_SETTING.sub("", value) for name, value in self.arguments.items()}

    @property
    def login_script(self) -> str:
        """This script gives the logins back to those public arguments that a build's step can see."""
        return "".join(
            f'[ "${{{name}-}}" != {shlex.quote(public)} ] || export {name}={shlex.quote(self.arguments[name])}\n'
            for name, public in self.public_arguments.items()
            if public != self.arguments[name]
        )

    def masked(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "****")
        return without_logins(text)


def mirrors_for(declared: Collection[str], env: Mapping[str, str]) -> Mirrors:
    """Return the settings in `env` for a Dockerfile that declares these arguments."""
    arguments = {
        name: env[name] for name in (*_PROXIES, *(name for name in _PIP if name in declared)) if env.get(name)
    }
    files: dict[str, Path] = {}
    if "BASE_REGISTRY" in declared and env.get("CI_LIB_BASE_REGISTRY"):
        arguments["BASE_REGISTRY"] = env["CI_LIB_BASE_REGISTRY"].rstrip("/") + "/"
    if "PIP_CERT" in declared and env.get("PIP_CERT"):
        arguments["PIP_CERT"] = ".ci-lib/ca.pem"
        files[".ci-lib/ca.pem"] = _existing("PIP_CERT", env["PIP_CERT"])
    if "PIP_FIND_LINKS" in declared and env.get("PIP_FIND_LINKS"):
        links = env["PIP_FIND_LINKS"].split()
        for number, link in enumerate(links):
            if "://" not in link.removeprefix("file://"):
                folder = _existing("PIP_FIND_LINKS", link.removeprefix("file://"))
                links[number] = f".ci-lib/wheels{number}"
                wheels = filter(Path.is_file, folder.iterdir() if folder.is_dir() else [folder])
                files.update({f"{links[number]}/{path.name}": path.resolve() for path in wheels})
        arguments["PIP_FIND_LINKS"] = " ".join(links)
    return Mirrors(arguments, files, env.get("CI_LIB_BUILD_NETWORK") or None)


def _existing(variable: str, text: str) -> Path:
    path = Path(text).expanduser().resolve()
    if not path.exists():
        raise UsageError(f"{variable} names {text}, which does not exist. Correct it, or unset it.")
    return path
