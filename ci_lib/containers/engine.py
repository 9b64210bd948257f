"""Reaching the Docker engine, and putting its failures into words."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ci_lib.linux.liveness import answer_seconds
from ci_lib.model.errors import InfrastructureError

# The SDK's APIClient. Its stubs leave out most of what is used here.
Api = Any

_ANSWER_SECONDS = 10
_REQUEST_SECONDS = 120  # a busy engine is slow to create and to remove
_SILENCE_SECONDS = 3600  # of a build, a pull or a push

_Item = TypeVar("_Item")


def connect() -> Api:
    import docker

    try:
        api = docker.from_env(timeout=_ANSWER_SECONDS).api
    except (docker.errors.DockerException, OSError) as error:
        raise InfrastructureError(
            f"Docker does not answer: {cause(error)}. "
            "Start it, see that you may use its socket, or name another engine in DOCKER_HOST."
        ) from None
    api.timeout = _REQUEST_SECONDS
    return api


def status() -> tuple[bool, str]:
    """Return whether Docker answers within a few seconds, and its version, or else why not."""
    try:
        with connect() as api, failing_to("ask for its version"):
            api.timeout = _ANSWER_SECONDS
            about = api.version()
    except InfrastructureError as error:
        return False, str(error)
    return True, f"{_product(about)} {about.get('Version')} on {about.get('Arch')}"


def is_podman(api: Api) -> bool:
    with failing_to("ask for its version"):
        return _product(api.version()) == "Podman"


def _product(about: Any) -> str:
    parts = (part.get("Name", "") for part in about.get("Components") or ())
    return "Podman" if any(name.startswith("Podman") for name in parts) else "Docker"


def runtimes(api: Api) -> list[str]:
    """Return the runtimes that a container can ask for. Podman ignores that wish, and takes its default one."""
    with failing_to("list its runtimes"):
        about = api.info()
    return [about.get("DefaultRuntime", "")] if is_podman(api) else list(about.get("Runtimes") or ())


def architecture(api: Api) -> str:
    with failing_to("ask for its version"):
        return str(api.version()["Arch"])


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    from docker.errors import APIError, DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except APIError as error:
        raise InfrastructureError(f"Docker could not {action}: {error.explanation or error}") from None
    except KeyError as error:  # from the SDK, when Podman words an error as a line of a stream
        if (response := getattr(error.__context__, "response", None)) is None:
            raise
        raise InfrastructureError(f"Docker could not {action}: {response.text.strip()}") from None
    except DockerException as error:
        raise InfrastructureError(f"could not {action}: {error}") from None
    except (OSError, HTTPError) as error:
        if getattr(error, "filename", None):  # one of our own files
            raise InfrastructureError(f"could not {action}: {error}") from None
        raise InfrastructureError(
            f"the Docker engine stopped answering when asked to {action}: {cause(error)}. "
            "Its log may say why."
        ) from None


def cause(error: BaseException) -> str:
    """Return the system's few words, which the SDK wraps in three layers of its own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def call_with_timeout(api: Api, request: Callable[[], _Item]) -> _Item:
    """Give a deadline to a request for which the SDK has none."""
    return next(stream_with_timeout(api, lambda: [request()], api.timeout))


def confirm_alive(api: Api) -> None:
    """Raise if the engine does not answer. After a failure, the requests that clean up get next to no time."""
    usual, api.timeout = api.timeout, answer_seconds()
    try:
        with failing_to("confirm that it is alive"):
            api.ping()
    except InfrastructureError:
        usual = 1
        raise
    finally:
        api.timeout = usual


def stream_with_timeout(
    api: Api | None, request: Callable[[], Iterable[_Item]], silence: float = _SILENCE_SECONDS
) -> Iterator[_Item]:
    """The SDK's streams have no deadline. While one is silent, the engine must still answer, if there is one."""
    items: queue.SimpleQueue[list[_Item] | Exception] = queue.SimpleQueue()

    def read() -> None:
        try:
            for item in request():
                items.put([item])
            items.put([])
        except Exception as error:
            items.put(error)

    threading.Thread(target=read, daemon=True).start()
    deadline = time.monotonic() + silence
    while True:
        try:
            found = items.get(timeout=min(silence, answer_seconds()))
        except queue.Empty:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"nothing came for {silence:g} s") from None
            if api:
                confirm_alive(api)
            continue
        deadline = time.monotonic() + silence
        if isinstance(found, Exception):
            raise found
        if not found:
            return
        yield found[0]
