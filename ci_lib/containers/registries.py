"""Finding, pulling and pushing images. The SDK raises for none of the errors inside a stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ci_lib.containers.engine import Api, confirm_alive, failing_to, is_podman, stream_with_timeout
from ci_lib.model.errors import InfrastructureError

_MILESTONES = ("Pull complete", "Pushed")


def find(api: Api, name: str) -> dict[str, Any] | None:
    """Return the engine's own record of the image, if it has the image."""
    from docker.errors import NotFound

    with failing_to(f"look for {name}"):
        try:
            return dict(api.inspect_image(name))
        except NotFound:
            return None


def why_absent(api: Api, name: str, platform: str | None) -> str:
    """Return nothing if the registry has the image. Docker downloads nothing for this, but Podman can only pull."""
    from docker.errors import APIError

    if is_podman(api):
        try:
            list(pull(api, name, platform))
        except InfrastructureError as error:
            confirm_alive(api)
            return " ".join(str(error).split())
        return ""
    with failing_to(f"look for {name}"):
        try:
            api.inspect_distribution(name)
        except APIError as error:
            return " ".join(str(error.explanation or error).split())
    return ""


def rename(api: Api, image: str, name: str) -> None:
    with failing_to(f"tag {name}"):
        api.tag(image, *name.rsplit(":", 1))


def pull(api: Api, name: str, platform: str | None = None) -> Iterator[str]:
    yield f"pulling {name}"
    with failing_to(f"pull {name}"):
        yield from _progress(
            api, lambda: api.pull(name, stream=True, decode=True, platform=platform), f"pull {name}"
        )


def push(api: Api, name: str) -> Iterator[str]:
    yield f"pushing {name}"
    with failing_to(f"push {name}"):
        yield from _progress(api, lambda: api.push(name, stream=True, decode=True), f"push {name}")


def error_in(message: dict[str, Any]) -> str:
    detail = message.get("errorDetail")
    return str((detail or {}).get("message") or message.get("error") or detail or "")


def progress_in(message: dict[str, Any]) -> str:
    return f"layer {message.get('id')}: {message['status']}" if message.get("status") in _MILESTONES else ""


def _progress(api: Api, request: Callable[[], Iterable[dict[str, Any]]], action: str) -> Iterator[str]:
    for message in stream_with_timeout(api, request):
        if error := error_in(message):
            raise InfrastructureError(f"Docker could not {action}: {error}")
        if line := progress_in(message):
            yield f"  {line}"
