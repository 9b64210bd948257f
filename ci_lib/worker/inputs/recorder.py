"""Makes this process record what it depends on, and its forks too. Other modules call it at their turning points."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType

from ci_lib.imports import kinds
from ci_lib.model.ipc import input_log
from ci_lib.model.unbound import Unbound
from ci_lib.worker.inputs import calls, files, log

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

# They describe the machine, or compile what torch has generated.
_PROBES = ("uname", "lscpu", "ldconfig", "nvidia-smi", "npu-smi", "hostname", "nproc", "getconf")
_PROBERS = ("platform", "ctypes.util", "uuid", "torch._inductor", "triton", "cpuinfo")
_LOOPBACK = ("127.", "::1", "::ffff:127.", "localhost", "0.0.0.0")
_variables: dict[str, None] = {}
_patches = contextlib.ExitStack()


def install(folder: str) -> None:
    files.install()  # first: up to Python 3.10, `pathlib` keeps the functions that it finds on import
    from ci_lib.warm import variables

    log.begin(folder)
    calls.begin()
    begin_program(getattr(sys, "orig_argv", ()))
    _patches.enter_context(variables.on_read(lambda name, is_copy: None if is_copy else _note_variable(name)))
    os.register_at_fork(before=flush, after_in_child=log.begin_own)
    atexit.register(finish)
    real_exit = os._exit

    def finish_and_exit(status: int) -> None:
        try:
            finish()
        finally:
            real_exit(status)

    os._exit = Unbound(finish_and_exit, real_exit)
    sys.addaudithook(_audit)


def join_gang() -> None:
    log.join_gang()


def begin_program(words: Sequence[str]) -> None:
    log.write(input_log.BEGAN, str(os.getpid()))
    if any("multiprocessing.resource_tracker" in word for word in words):
        run_no_tests()


def run_no_tests() -> None:
    """For a helper, which is killed in the end."""
    log.write(input_log.COMPLETE, "")


def flush() -> None:
    calls.flush()
    log.write_all([(input_log.VARIABLE, name, "") for name in list(_variables) if log.is_news("$", name)])


def finish() -> None:
    flush()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb", buffering=0) as maps:
        for path in {line[line.find(b" /") + 1 :] for line in maps.read().splitlines() if b".so" in line}:
            _note_library(path)
    if calls.is_working:
        log.write(input_log.COMPLETE, "")


def end_collection(is_whole: bool) -> None:
    for name, module in list(sys.modules.items()) if is_whole else ():
        path = kinds.path_of(module)
        if kinds.is_users(path) and path.endswith(".py"):
            log.note(input_log.COLLECTED, os.path.normpath(path))
        elif kinds.is_library(path) and (
            kinds.is_intrusive(name) or ("." not in name and not kinds.is_trusted(name))
        ):
            log.note(input_log.LIBRARY, name)
    flush()


def search(name: str, path: Sequence[str] | None) -> None:
    """A module that is added there later may be found instead."""
    folders = [files.input_path(entry or ".") for entry in (sys.path if path is None else path)]
    for folder in filter(None, folders):
        log.note(input_log.SEARCHED, folder)
        if path is not None:
            log.note(input_log.SOUGHT, f"{folder}/{name.rpartition('.')[2]}")
    if path is None:
        log.note(input_log.SOUGHT, name)


def start_program(name: str, pid: int, is_python: bool) -> None:
    if is_python:
        log.write(input_log.STARTED, name, str(pid))
    elif os.path.basename(name) not in _PROBES and not _is_called_by(_PROBERS):
        log.note(input_log.DOUBT, f"it starts {os.path.basename(name)}, which is not Python")


def _note_variable(name: str) -> None:
    """No more than this, since `torch.compile` traces it."""
    _variables[name] = None


def _note_library(path: object, *_: object) -> None:
    if isinstance(path, (str, bytes)) and "/" in os.fsdecode(path) and (file := files.input_path(path)):
        is_there = input_log.state_of(file, log.job_began) != input_log.ABSENT
        log.note(input_log.NATIVE, file) if is_there else log.note(input_log.READ, file, input_log.ABSENT)


def _is_called_by(modules: tuple[str, ...]) -> bool:
    frame: Any = sys._getframe(1)
    while frame and not files.module_of(frame).startswith(modules):
        frame = frame.f_back
    return frame is not None


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        try:
            _HANDLERS[event](*args)
        except Exception as error:  # the test must go on as it would without us
            log.note(input_log.DOUBT, f"recording failed with {type(error).__name__}")


def _on_exec(code: object) -> None:
    if not isinstance(code, CodeType) or code.co_filename.startswith("<"):
        return
    caller = sys._getframe(1).f_back
    module, name = files.module_of(caller) if caller else "", code.co_filename
    is_import = module.startswith(("importlib.", "_frozen_importlib", "_pytest.assertion"))
    if caller and isinstance(rewritten := is_import and caller.f_locals.get("module"), ModuleType):
        name = kinds.path_of(rewritten) or name  # pytest's bytecode names the folder that it was made in
    if file := files.input_path(name):
        log.note(input_log.IMPORTED if is_import else input_log.EXECUTED, file)
        calls.watch(code, file)


def _on_attribute(owner: object, name: str) -> None:
    """`torch.compile` and cloudpickle take a function's code, and run a copy."""
    if name == "__code__" and type(owner) is FunctionType and (caller := sys._getframe(1).f_back):
        module = files.module_of(caller)
        if not module.startswith(("ci_lib.", "_pytest.", "pluggy")) and not files.is_standard(caller):
            calls.count_as_run(owner.__code__)


def _on_new_code(_code: object, name: str, *_: object) -> None:
    if name.startswith("/") and (file := files.input_path(name)):
        log.note(input_log.WHOLE, file)


def _on_connect(_socket: object, address: object) -> None:
    host = str(address[0]) if isinstance(address, tuple) else ""
    if host and not host.startswith(_LOOPBACK) and host != os.uname().nodename:
        log.note(input_log.DOUBT, "it connects to another host")


def _on_replace(path: Any, *_: object) -> None:
    if files.module_of(sys._getframe(2)).startswith("ci_lib.") and path == sys.executable:
        finish()
    else:
        _on_unfollowed_program()


def _on_unfollowed_program(*_: object) -> None:
    log.note(input_log.DOUBT, "it starts a program without `subprocess`")


_HANDLERS: dict[str, Callable[..., None]] = {
    "exec": _on_exec,
    "object.__getattr__": _on_attribute,
    "code.__new__": _on_new_code,
    "open": files.opened,
    "sqlite3.connect": lambda path: files.use(input_log.READ, path),
    "os.mkdir": files.made,
    "import": lambda _name, file, *_: _note_library(file),
    "ctypes.dlopen": _note_library,
    "socket.connect": _on_connect,
    "os.exec": _on_replace,
    **dict.fromkeys(("os.listdir", "os.scandir"), lambda path: files.use(input_log.LISTED, path or ".")),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), lambda _source, path, *_: files.made(path)),
    **dict.fromkeys(("os.system", "os.posix_spawn"), _on_unfollowed_program),
}
