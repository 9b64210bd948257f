"""Makes this process log what it depends on. Its forks inherit the hooks, and all that was logged before.

The worker calls the public functions of this module, and nothing else of the package.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import posix  # its functions are those of `os`, which tests patch
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from types import CodeType, FrameType, FunctionType, ModuleType

from ci_lib.model.ipc.gang_files import GANG_VARIABLE
from ci_lib.model.unbound import Unbound
from ci_lib.selection import log
from ci_lib.selection.tracing import callers, calls, files, variables, writer

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_THIS_HOST = ("", "localhost", "0.0.0.0", "::", "::1")

_is_helper = False


def install(folder: str) -> None:
    """It must come before any code of the project, in each new interpreter."""
    writer.begin(folder, os.environ[GANG_VARIABLE])
    # The audit events of these are missing, or lack `dir_fd`.
    for name in ("stat", "lstat", "access", "readlink", "open"):
        setattr(os, name, _noting(name))
    _note_searches()
    variables.install()
    calls.begin()
    begin_program(getattr(sys, "orig_argv", ()))
    for module in list(sys.modules.values()):  # a .pth file may have imported some of the project
        if file := files.traced(_file_of(module)):
            writer.note(log.WHOLE, file)
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    atexit.register(finish)
    real_exit = os._exit

    def finish_and_exit(status: int) -> None:
        try:
            finish()
        finally:
            real_exit(status)

    os._exit = Unbound(finish_and_exit, real_exit)
    sys.addaudithook(_audit)


def join_job() -> None:
    """This process was forked from one that outlives its jobs, which use one folder of logs in turn."""
    writer.read_start()


def join_gang() -> None:
    """This process has become a worker of the gang that its environment names."""
    gang = os.environ[GANG_VARIABLE]
    writer.join_gang(gang)
    begin_program(())
    files.forget()  # an earlier test may have changed what the parent had looked at
    files.worker_pid = posix.getpid()
    if tmpdir := files.traced(f"{gang}/tmp"):  # a link, if the gang has a TMPDIR of its own
        writer.note(log.MADE, tmpdir)


def begin_program(words: Sequence[str]) -> None:
    """This process now runs a Python program with that command line."""
    global _is_helper
    _is_helper = False
    writer.write([(log.BEGAN, str(posix.getpid()), "")])
    if any("multiprocessing.resource_tracker" in word for word in words):
        run_no_tests()


def run_no_tests() -> None:
    """This process is a helper, and so are its forks until they begin a program. Killing one leaves no gap."""
    global _is_helper
    _is_helper = True
    writer.write([(log.HELPER, "", "")])


def end_collection(has_all_files: bool) -> None:
    if has_all_files:
        writer.note(log.COLLECTED, "", "\n".join(map(str, sys.path)))
    calls.flush()


def start_program(path: str, pid: int, is_python: bool) -> None:
    name = os.path.basename(path)
    if is_python:
        writer.note(log.STARTED, name, str(pid))
        if "/" in path:  # it must stay executable
            files.use(None, log.CHECKED, path)
    else:
        writer.note(log.PROGRAM, name)


def finish() -> None:
    """This process is about to end without running `atexit`, or to become a new interpreter."""
    calls.flush()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb", buffering=0) as maps:
        for path in {line[line.find(b" /") + 1 :] for line in maps.read().splitlines() if b".so" in line}:
            _on_library(None, path)
    if calls.is_working:
        writer.write([(log.COMPLETE, "", "")])


def _before_fork() -> None:
    calls.flush()
    writer.before_fork()


def _after_fork() -> None:
    writer.begin_own()
    if _is_helper:
        run_no_tests()


def _guarded(handler: Callable[..., None], *args: object) -> None:
    """The test must go on as it would without us."""
    try:
        handler(*args)
    except Exception as error:
        writer.note(log.DOUBT, f"recording failed with {type(error).__name__}")


def _noting(name: str) -> Unbound:
    function = getattr(os, name)

    def note(frame: FrameType | None, path: object, folder: int | None) -> None:
        if name == "open" and folder is None:
            return
        # `linecache` checks a file that it holds, and then hands out its text.
        is_read = name == "open" or bool(frame and callers.module_of(frame) == "linecache")
        files.use(frame, log.READ if is_read else log.CHECKED, files.within(folder, path))

    def noted(*args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("path")
        if not isinstance(path, int):
            _guarded(note, sys._getframe(1).f_back, path, kwargs.get("dir_fd"))
        return function(*args, **kwargs)

    return Unbound(noted, function)


def _note_searches() -> None:
    find_spec = PathFinder.find_spec

    def noted_find_spec(_cls: type, fullname: str, path: Any = None, target: Any = None) -> Any:
        _guarded(_on_search, fullname, path)
        return find_spec(fullname, path, target)

    PathFinder.find_spec = classmethod(noted_find_spec)  # type: ignore[assignment, method-assign]


def _on_search(module: str, path: Sequence[str] | None) -> None:
    """A module that is added to one of the folders later may be found instead."""
    name = module.rpartition(".")[2]
    for folder in filter(
        None, (files.traced(entry or ".") for entry in (sys.path if path is None else path))
    ):
        writer.note(log.SEARCHED, folder)
        if path is not None:
            writer.note(log.SOUGHT, name, folder)
    if path is None:
        writer.note(log.SOUGHT, name)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _guarded(_HANDLERS[event], sys._getframe().f_back, *args)


def _on_exec(frame: FrameType | None, code: object) -> None:
    if not isinstance(code, CodeType) or code.co_filename.startswith("<"):
        return
    name = code.co_filename
    if frame and callers.module_of(frame) == "_pytest.assertion.rewrite":
        # Its bytecode names the folder that it was made in.
        name = _file_of(frame.f_locals.get("module")) or name
    if file := files.traced(name):
        writer.note(log.SOURCE, file)
        calls.watch(code, file)


def _file_of(module: object) -> str | None:
    """A lazy module must not be asked for an attribute."""
    return (
        object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(module, ModuleType)
        else None
    )


def _on_attribute(frame: FrameType | None, owner: object, name: str) -> None:
    """`torch.compile` and cloudpickle take a function's code, and run a copy."""
    if name == "__code__" and type(owner) is FunctionType and frame:
        if not (callers.is_pytest(frame) or callers.is_ours(frame) or callers.is_standard(frame)):
            calls.count_as_run(owner.__code__)


def _on_new_code(_frame: object, _code: object, name: str, *_: object) -> None:
    if not name.startswith("<") and (file := files.traced(name)):
        writer.note(log.WHOLE, file)


def _on_library(_frame: object, path: object, *_: object) -> None:
    if (
        isinstance(path, (str, bytes, os.PathLike))
        and "/" in os.fsdecode(path)
        and (file := files.traced(path))
    ):
        writer.note(log.NATIVE, file, log.state_of(file, writer.job_began))


def _on_connect(_frame: object, _socket: object, address: object) -> None:
    host = str(address[0]).removeprefix("::ffff:") if isinstance(address, tuple) else ""
    is_loopback = host.startswith("127.") and host.replace(".", "").isdecimal()
    if not is_loopback and host not in (*_THIS_HOST, posix.uname().nodename):
        writer.note(log.DOUBT, "it connects to another host")


def _on_replace(frame: FrameType | None, path: object, *_: object) -> None:
    if frame and callers.is_ours(frame) and path == sys.executable:
        finish()
    else:
        _on_unfollowed_program()


def _on_unfollowed_program(*_: object) -> None:
    writer.note(log.DOUBT, "it starts a program without `subprocess`")


def _on_listing(frame: FrameType | None, path: object) -> None:
    files.use(frame, log.LISTED, "." if path is None else path)


_HANDLERS: dict[str, Callable[..., None]] = {
    "exec": _on_exec,
    "object.__getattr__": _on_attribute,
    "code.__new__": _on_new_code,
    "open": files.opened,
    "sqlite3.connect": lambda frame, path: files.use(frame, log.READ, path),
    "os.chdir": lambda frame, path: files.use(frame, log.CHECKED, path),
    "os.mkdir": files.created,
    "os.symlink": files.linked,
    "import": lambda frame, _name, file, *_: _on_library(frame, file),
    "ctypes.dlopen": _on_library,
    "socket.connect": _on_connect,
    "os.exec": _on_replace,
    **dict.fromkeys(("os.listdir", "os.scandir"), _on_listing),
    **dict.fromkeys(("os.rename", "os.link"), files.moved),
    **dict.fromkeys(("os.remove", "os.rmdir"), files.removed),
    **dict.fromkeys(("os.system", "os.posix_spawn"), _on_unfollowed_program),
}
