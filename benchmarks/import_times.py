"""At its exit, each process adds a line to $IMPORT_TIMES: its CPU time so far, and each module's part of that."""

import atexit
import importlib
import os
import time

_LOG = os.environ.get("IMPORT_TIMES")
_imports = {"(the interpreter's start)": time.process_time()}
_inner = {}  # by thread: for each import that is running, the time of those within it


def _timed(find_and_load):
    def timed(name, import_):
        stack = _inner.setdefault(importlib._bootstrap._thread.get_ident(), [0.0])
        started = time.thread_time()
        stack.append(0.0)
        try:
            return find_and_load(name, import_)
        finally:
            seconds = time.thread_time() - started
            _imports[name] = _imports.get(name, 0.0) + max(seconds - stack.pop(), 0.0)
            stack[-1] += seconds

    timed.__code__ = timed.__code__.replace(co_filename="<frozen importlib._bootstrap>")  # for `stacklevel`
    return timed


def _report():
    import json

    line = json.dumps({"total": time.process_time(), "imports": dict(_imports)}) + "\n"
    with open(_LOG, "ab", buffering=0) as log:
        log.write(line.encode())


def _report_then_exit(status, exit=os._exit):
    try:
        _report()
    finally:
        exit(status)


if _LOG:
    importlib._bootstrap._find_and_load = _timed(importlib._bootstrap._find_and_load)
    os.register_at_fork(after_in_child=_imports.clear)
    atexit.register(_report)
    os._exit = _report_then_exit
