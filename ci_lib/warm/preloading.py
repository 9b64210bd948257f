"""This imports modules of the base for later forks, traces what each import reads and does, and hides them."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import os
import posix
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ci_lib.imports import kinds
from ci_lib.linux import descriptors, gang_env
from ci_lib.linux.clock import thread_time
from ci_lib.model.import_log import Import
from ci_lib.warm import fast_exit, fork_safety, generators, hidden, hints, imports, pool, variables, watching
from ci_lib.warm.hidden import Effect, ImportTrace, NativeCode, Read, Walk

_TORCH_NAMESPACES = ("torch", "torch.cuda", "torch.npu", "torch.distributed")

plugin_threads: set[threading.Thread] = set()  # they run no code of the tests, and so import nothing
_order = itertools.count()
_spans: dict[str, range] = {}  # when each module's import began and ended
_outermost: set[str] = set()  # the modules that have been asked for
# Packages. The first native module of each loads its runtimes, such as OpenMP.
_with_native_code: set[str] = set()


def lacking(wanted: Iterable[Import]) -> list[Import]:
    return [item for item in wanted if item.module not in hidden.traces and item.module not in sys.modules]


def preload(wanted: Sequence[Import], is_required: bool = False) -> str:
    """Import and hide the modules. Return why this process is now unfit to be forked, or nothing.

    The errors of what `is_required` are raised. Other modules may fail to import.
    """
    was_collecting, finalizers = gc.isenabled(), fast_exit.finalizers()
    gc.disable()
    tracer, started = _Tracer(is_required), thread_time()
    try:
        with tracer.tracing():
            for item in wanted:
                if why := tracer.run(item):
                    return why
        tracer.hide()
        fast_exit.cancel_finalizers(but=finalizers)
        generators.forget_draws()
    finally:
        imports.log_preloading(thread_time() - started)
        gc.freeze()
        if was_collecting:
            gc.enable()
    return ""


def preload_for_fork() -> None:
    """Import here, once and unseen, what `fork` children are expected to import of the base."""
    wanted = lacking(map(Import, hints.of_forks()))
    is_alone = set(threading.enumerate()) <= {threading.current_thread(), *plugin_threads}
    if wanted and is_alone and not has_patched_torch():
        preload(wanted)


def has_patched_torch() -> bool:
    """If torch is patched, an import now might keep something that a later import would not find."""
    return bool(hidden.patched(_TORCH_NAMESPACES))


class _Tracer(imports.Observer):
    def __init__(self, is_required: bool) -> None:
        self._is_required = is_required
        self._visible = set(sys.modules)
        self._known = {*sys.modules, *hidden.modules}
        self._stack: list[tuple[str, ImportTrace, int]] = [("", ImportTrace(), 0)]
        self._new: list[str] = []
        self._native: dict[str, NativeCode] = {}
        self._conflict = ""
        self._added_folders: dict[
            str, set[str]
        ] = {}  # to `sys.path`, each with the modules that it held then
        # What a required import prints must reach the log, in case it crashes.
        self._output = {} if is_required else {fd: nameless_file() for fd in (1, 2)}
        self._resources: fork_safety.Resources

    def run(self, item: Import) -> str:
        os.environ.update(item.env)
        self._path = list(sys.path)
        try:
            importlib.import_module(item.module)
        except (Exception, SystemExit):
            if self._is_required:
                raise
        finally:
            hidden.closure.cache_clear()
        if self._is_required:
            return fork_safety.device_hazard()
        return f"came too late: {self._conflict}" if self._conflict else self._resources.hazard()

    def hide(self) -> None:
        self._find_native_libraries()
        for folder, earlier in self._added_folders.items():
            hidden.generated.update(hidden.local_names([folder]) - earlier)
        for name in self._new:
            self._index(name)
        names = [name for name in sys.modules if name not in self._visible and name in hidden.traces]
        for name in names:
            package, _, attribute = name.rpartition(".")
            attributes = getattr(sys.modules.get(package), "__dict__", {})
            if attributes.get(attribute) is sys.modules[name] and not self._comes_with_its_package(name):
                del attributes[attribute]
                hidden.unbound_submodules.add(name)
        hidden.modules.update({name: sys.modules.pop(name) for name in names})
        hidden.closure.cache_clear()
        _outermost.update(self._stack[0][1].needs)
        for name in _outermost:
            hidden.closure(name)  # so that no fork has to

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        env, path = dict(os.environ), list(sys.path)
        environ = type(os.environ)
        with contextlib.ExitStack() as stack:
            # If an import crashes, what it printed is lost. The process that imports it next will print it again.
            for fd, file in self._output.items():
                stack.callback(os.close, file)
                stack.enter_context(descriptors.redirected(fd, file))
            stack.enter_context(_low_descriptors_taken())
            self._resources = fork_safety.Resources()
            stack.callback(variables.replace_all, env)
            stack.callback(sys.path.__setitem__, slice(None), path)
            stack.enter_context(self._recording_warnings())
            stack.enter_context(variables.on_read(self._note_read, self._note_walk))
            for owner, name, value in (
                (imports, "observer", self),
                (hidden, "is_preloading", True),
                (hidden, "on_conflict", self._note_conflict),
                (builtins, "__import__", self._noting_import(builtins.__import__)),
                (environ, "__setitem__", self._noting_write(environ.__setitem__)),
                (environ, "__delitem__", self._noting_write(environ.__delitem__)),
                (atexit, "register", self._noting_exit_handler(atexit.register)),
            ):
                stack.enter_context(watching.replaced(owner, name, value))
            stack.enter_context(generators.watched())
            self._sizes, self._path = dict.fromkeys(self._output, 0), list(path)
            yield

    # The import system's side

    def begin(self, name: str, is_preloaded: bool) -> None:
        self._flush_effects()
        self._trace.needs.add(name)
        self._stack.append((name, ImportTrace({name.rpartition(".")[0]} - {""}), next(_order)))

    def end(self, name: str) -> None:
        self._known.add(name)
        self._flush_effects()
        _, trace, begun = self._stack.pop()
        module, package = sys.modules.get(name), name.partition(".")[0]
        if name in hidden.traces and (hidden.traces[name].origin is not None or module is None):
            hidden.traces[name].needs |= trace.needs
        elif module is not None and _is_standard(package):  # it stays in sight, so it counts as its importer
            self._trace.needs |= trace.needs
            self._trace.reads.update(trace.reads)
        else:
            self._add(name, trace)
            _spans[name] = range(begun, next(_order))
            if kinds.path_of(module).endswith(".so") and package not in _with_native_code:
                _with_native_code.add(package)
                trace.native = self._native[package] = NativeCode(next(_order), dict(os.environ), [])

    def reuse(self, name: str) -> None:
        self._trace.needs.add(name)

    def _noting_import(self, import_: Callable[..., Any]) -> Callable[..., object]:
        def noted_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = import_(name, globals, locals, fromlist, level)
            base = name
            if level:
                package = globals.get("__package__") or globals["__name__"]
                base = ".".join(filter(None, (package.rsplit(".", level - 1)[0], name)))
            self._trace.needs.add(base)
            self._trace.needs.update(sys.modules.keys() & {f"{base}.{item}" for item in fromlist or ()})
            return module

        return imports.as_importlibs_own(noted_import)

    # What the module that is being imported does

    @property
    def _trace(self) -> ImportTrace:
        return self._stack[-1][1]

    def _effect(self, kind: str, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self._trace.effects.append(Effect(next(_order), functools.partial(function, *args, **kwargs), kind))

    def _note_read(self, name: str, is_copy: bool) -> None:
        if not is_copy and name not in self._trace.writes:
            value = posix.environ.get(os.fsencode(name))
            self._trace.reads.setdefault(
                name, Read(next(_order), None if value is None else os.fsdecode(value))
            )

    def _note_walk(self) -> None:
        if prefix := watching.sought_prefix():
            self._trace.prefixes[prefix] = Walk(next(_order), variables.current())

    def _noting_write(self, write: Callable[..., None]) -> Callable[..., None]:
        def noted_write(environ: Any, name: Any, *value: Any) -> None:
            write(environ, name, *value)
            name, text = os.fsdecode(name), os.fsdecode(value[0]) if value else None
            read = self._trace.reads.get(name)
            # Inductor writes back the folder that it has read. Done again, that would undo a fork's own value.
            is_written_back = read and read.value == text and name not in self._trace.writes
            if not is_written_back and sys._getframe(1).f_code is not _set_variable.__code__:
                self._trace.writes.setdefault(name, []).append((next(_order), text))
                self._effect("state", _set_variable, name, text)

        return noted_write

    def _noting_exit_handler(self, register: Callable[..., Any]) -> Callable[..., Any]:
        def noted_register(function: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
            if imports.observer is not self or kinds.is_standard(sys._getframe(1).f_code.co_filename):
                return register(function, *args, **kwargs)
            self._effect("exit", register, function, *args, **kwargs)
            return function

        return noted_register

    def _note_conflict(self, why: str) -> None:
        self._conflict = why

    @contextlib.contextmanager
    def _recording_warnings(self) -> Iterator[None]:
        def show(
            message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
        ) -> None:
            module = next((name for name, *_ in reversed(self._stack) if _is_in(name, filename)), None)
            self._effect("output", warnings.warn_explicit, message, category, filename, lineno, module)

        with warnings.catch_warnings():
            warnings.resetwarnings()
            warnings.simplefilter("default")
            warnings.showwarning = show
            self._filters, self._noted_filters = warnings.filters, set(warnings.filters)
            yield

    def _flush_effects(self) -> None:
        """Attribute to the current module what has happened since the last import began or ended."""
        for fd, file in self._output.items():
            (sys.stdout if fd == 1 else sys.stderr).flush()
            if (size := os.lseek(file, 0, os.SEEK_CUR)) > self._sizes[fd]:
                text = os.pread(file, size - self._sizes[fd], self._sizes[fd])
                self._sizes[fd] = size
                self._effect("output", _print, fd, text)
        if len(self._filters) != len(self._noted_filters):
            for added in reversed([entry for entry in self._filters if entry not in self._noted_filters]):
                self._effect("output", _add_filter, added)
            self._noted_filters = set(self._filters)
        if sys.path != self._path:
            for entry in (entry for entry in sys.path if entry not in self._path):
                self._trace.folders.add(entry)
                self._added_folders.setdefault(entry, hidden.local_names([entry]))
                self._effect("state", _add_to_path, entry, entry == sys.path[0])
            for entry in (entry for entry in self._path if entry not in sys.path):
                self._effect("state", _remove_from_path, entry)
            self._path = list(sys.path)
        self._adopt_aliases()

    def _adopt_aliases(self) -> None:
        """Some modules put others in `sys.modules` themselves. Those are among the last entries."""
        owner, importing = self._stack[-1][0], {name for name, _, _ in self._stack}
        for name in list(itertools.takewhile(self._is_recent, reversed(sys.modules))):
            self._known.add(name)
            if name not in importing and not _is_standard(name.partition(".")[0]):
                self._trace.needs.add(name)
                self._add(name, ImportTrace({owner}))
                _spans[name] = range(order := next(_order), order)

    def _is_recent(self, name: str) -> bool:
        return name not in self._known or name == self._stack[-1][0]

    # Putting it away

    def _add(self, name: str, trace: ImportTrace) -> None:
        hidden.traces[name] = trace
        hidden.note_origin(name)
        self._new.append(name)

    def _index(self, name: str) -> None:
        trace = hidden.traces[name]
        trace.needs &= hidden.traces.keys()
        if trace.reads or trace.prefixes or trace.effects or trace.native:
            hidden.modules_with_effects.add(name)
        if "." not in name and (trace.origin is None or _spans[name]):  # an alias has no span
            hidden.top_level.add(name)

    def _comes_with_its_package(self, name: str) -> bool:
        packages = (name.rpartition(".")[0], name.partition(".")[0])
        return any(
            package not in self._visible and _spans[name].stop in _spans.get(package, ())
            for package in packages
        )

    def _find_native_libraries(self) -> None:
        mapped = variables.loaded_libraries()
        for package, native in self._native.items():
            place = kinds.path_of(sys.modules.get(package)).removesuffix("/__init__.py")
            native.libraries.extend(
                sorted(
                    file for file in mapped if file.startswith((f"{place}/", f"{place}.")) or file == place
                )
            )


def _is_standard(package: str) -> bool:
    file = kinds.path_of(sys.modules.get(package))
    return package in sys.modules and (not file or kinds.is_standard(file))


def _is_in(module: str, file: str) -> bool:
    return kinds.path_of(sys.modules.get(module)) == file


def _set_variable(name: str, value: str | None) -> None:
    if value is not None:
        os.environ[name] = value
    elif os.fsencode(name) in os.environ._data:  # type: ignore[attr-defined]  # `in` would count as a read
        del os.environ[name]


def _print(fd: int, text: bytes) -> None:
    stream = sys.stdout if fd == 1 else sys.stderr
    stream.write(text.decode(errors="replace"))


def _add_filter(entry: Any) -> None:
    warnings._add_filter(*entry, append=False)  # type: ignore[attr-defined]


def _add_to_path(entry: str, is_first: bool) -> None:
    if entry not in sys.path:
        sys.path.insert(0 if is_first else len(sys.path), entry)


def _remove_from_path(entry: str) -> None:
    if entry in sys.path:
        sys.path.remove(entry)


def nameless_file() -> int:
    with tempfile.TemporaryFile(dir=gang_env.gang()) as file:
        return os.dup(file.fileno())


@contextlib.contextmanager
def _low_descriptors_taken() -> Iterator[None]:
    """What a library keeps open then has a number that no child's own descriptors are likely to need."""
    taken = [os.open(os.devnull, os.O_RDONLY)]
    with contextlib.suppress(OSError):
        while taken[-1] < min(pool.LOW_DESCRIPTORS, os.sysconf("SC_OPEN_MAX") // 2):
            taken.append(os.dup(taken[0]))
    try:
        yield
    finally:
        for fd in taken:
            os.close(fd)
