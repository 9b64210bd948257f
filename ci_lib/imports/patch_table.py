"""Every patch of CPython, torch and pytest, and every private name of theirs that we rely on.

Each watched process imports this file, so it imports next to nothing.
"""

from __future__ import annotations

import importlib
import sys


class Dependency:
    def __init__(self, module: str, names: str, lost: str, is_vital: bool = False, patch: str = "") -> None:
        self.module, self.names = module, names.split()  # a | in a name parts two spellings
        self.lost = lost  # what does not work without them
        self.is_vital = is_vital  # so no verdict can be trusted without them
        self.patch = patch  # the function of ours that gets the module once it is imported

    @property
    def is_standard(self) -> bool:
        return not self.module.startswith(("torch", "_pytest", "pytest", "hypothesis", "pydevd"))

    def missing_from(self, module: object) -> list[str]:
        return [
            name
            for name in self.names
            if not any(_has(module, spelling.split(".")) for spelling in name.split("|"))
        ]

    def complaint(self, what: str) -> str:
        return f"ci-lib cannot work with this version of {self.module} ({what}), so it loses {self.lost}"


_DEATHS = "the watch on processes that tests start"
_WARM = "warm starts"
_EXIT = "the orderly exit of forked processes"
_COLLECTIVES = "the check of collectives"
_POOLS = "the exception of a pool's worker whose peers wait for it"
_SKIPS = "a skip that a child's harness catches"
_SESSIONS = "pytest sessions in forked processes"
TABLE = (
    Dependency(
        "multiprocessing.process",
        "BaseProcess.start BaseProcess._bootstrap BaseProcess.exitcode BaseProcess._popen BaseProcess._target",
        _DEATHS,
        True,
        "children.patches.child_processes.watch_processes",
    ),
    Dependency(
        "multiprocessing.popen_fork",
        "Popen.poll Popen.wait",
        _DEATHS,
        True,
        "children.patches.child_processes.watch_exits",
    ),
    Dependency(
        "multiprocessing.popen_forkserver",
        "Popen.poll",
        _DEATHS,
        True,
        "children.patches.child_processes.watch_exits",
    ),
    Dependency(
        "multiprocessing.util",
        "spawnv_passfds _exit_function",
        _DEATHS,
        True,
        "worker.patches.subprocess_env.follow_spawns",
    ),
    Dependency(
        "subprocess",
        "Popen._execute_child Popen._handle_exitstatus Popen._child_created",
        _DEATHS,
        True,
        "worker.patches.subprocess_env.follow_subprocesses",
    ),
    Dependency(
        "multiprocessing.pool",
        "ExceptionWithTraceback",
        _POOLS,
        patch="children.patches.child_processes.watch_pools",
    ),
    Dependency(
        "concurrent.futures.process",
        "_ExceptionWithTraceback",
        _POOLS,
        patch="children.patches.child_processes.watch_pools",
    ),
    Dependency("unittest.case", "SkipTest", _SKIPS, patch="children.patches.caught_skips.watch_skips"),
    Dependency(
        "pdb",
        "Pdb.set_trace Pdb.interaction",
        "breakpoints in ranks that a test starts",
        patch="debugging.terminal.follow_pdb",
    ),
    Dependency(
        "pydevd",
        "PyDB.do_wait_suspend",
        "patience with a rank that is stopped in an editor",
        patch="debugging.editors.watch_pydevd",
    ),
    Dependency("_posixsubprocess", "fork_exec", _WARM, True),
    Dependency(
        "multiprocessing.reduction",
        "dump",
        "snapshots for `spawn` children",
        patch="warm.startup.keep_last_pickle",
    ),
    Dependency("multiprocessing.resource_tracker", "_resource_tracker._fd", _WARM, True),
    Dependency("random", "_urandom", _WARM, True),
    Dependency(
        "multiprocessing.resource_sharer",
        "_resource_sharer._address _resource_sharer._cache",
        "the delivery of tensors that a child has queued",
        True,
    ),
    Dependency(
        "socket",
        "socket.bind socket.connect",
        "private ports for Python servers",
        patch="ports.socket_patch.map_socket_ports",
    ),
    Dependency(
        "os", "kill killpg waitpid _exit", _DEATHS, True, "children.patches.system_calls.watch_system"
    ),
    Dependency("os", "waitid environ._data getpid urandom", _WARM, True),
    Dependency("os", "putenv unsetenv system", "the mapping of a test's device mask into its lease", True),
    Dependency("importlib._bootstrap", "_find_and_load", _WARM, True),
    Dependency("builtins", "__import__", _WARM, True),
    Dependency("warnings", "_add_filter", _WARM, True),
    Dependency("runpy", "_get_module_details _Error", _WARM, True),
    Dependency("sys", "_getframe excepthook", _DEATHS, True),
    Dependency("atexit", "register _clear _run_exitfuncs", _EXIT, True),
    Dependency("threading", "_shutdown Thread._set_native_id", _EXIT, True),
    Dependency(
        "threading",
        "_make_invoke_excepthook",
        "the exception of a thread whose peers wait for it",
        patch="children.patches.unreported.watch_threads",
    ),
    Dependency("weakref", "finalize._registry finalize._registered_with_atexit", _EXIT, True),
    Dependency("unittest", "TestSuite.run", "a case for each test under `--launch script`", True),
    Dependency(
        "torch.distributed",
        "TCPStore.port distributed_c10d._get_default_store distributed_c10d._world",
        "marked tests, and private ports for torch's stores",
        True,
        "ports.tcpstore_patch.map_store_ports",
    ),
    Dependency(
        "torch.distributed.distributed_c10d",
        "_World.default_pg _World.pg_map _World.pg_group_ranks _new_process_group_helper Work.wait "
        "ProcessGroup._get_backend",
        _COLLECTIVES,
    ),
    Dependency(
        "torch",
        "_C._dispatch_library _C._dispatch_find_schema_or_throw _C._dispatch_keyset_full_after _C.DisableTorchFunction "
        "_C.Future.wait",
        _COLLECTIVES,
        patch="collectives.patch.record_collectives",
    ),
    Dependency(
        "torch.multiprocessing.spawn",
        "ProcessContext.join ProcessException",
        "the knowledge of which deaths `mp.spawn` has reported",
        True,
        "children.patches.child_processes.watch_torch_spawn",
    ),
    Dependency(
        "torch.testing._internal.common_distributed",
        "MultiProcessTestCase._join_processes TEST_SKIPS",
        "the reading of torch's test harnesses",
        True,
        "children.patches.child_processes.watch_torch_harness",
    ),
    Dependency(
        "torch._inductor.cpp_builder",
        "CppBuilder",
        "the reuse of compiled kernels",
        patch="worker.patches.kernel_cache.share_kernels",
    ),
    Dependency(
        "torch.utils.file_baton",
        "FileBaton.try_acquire FileBaton.release",
        "the removal of an extension's build lock after a kill",
        patch="worker.patches.build_locks.watch_batons",
    ),
    Dependency(
        "torch_npu", "_C._npu_getDeviceCount", "the check that a forked process obeys its device mask"
    ),
    Dependency("_pytest.outcomes", "Skipped", _SKIPS, patch="children.patches.caught_skips.watch_skips"),
    Dependency("_pytest.config", "create_terminal_writer", _SESSIONS, True),
    Dependency("_pytest.config", "default_plugins", "the preloading of pytest's own plugins"),
    Dependency("_pytest.terminal", "TerminalReporter._tw", _SESSIONS, True),
    Dependency("_pytest.tmpdir", "TempPathFactory._basetemp", _SESSIONS, True),
    Dependency("_pytest.python", "Function._fixtureinfo", "the `ranks` marker", True),
    Dependency("_pytest.nodes", "Node._nodeid|Node._id Item._report_sections", "the `ranks` marker", True),
    Dependency("_pytest.main", "Session._notfound", "the other files' tests, when an id names a broken file"),
    Dependency(
        "hypothesis.core",
        "StateForActualGivenExecution.execute_once",
        "the failure of a rank that is still replaying it",
        patch="children.patches.unreported.watch_examples",
    ),
    Dependency(
        "pytest_cov.plugin",
        "CovPlugin._should_report CovPlugin._is_worker",
        "one coverage report over all files",
    ),
)


def check(dependencies: list[Dependency]) -> list[tuple[str, bool]]:
    """Return a complaint about each that has changed, and whether it is vital. This imports their modules."""
    found = []
    for dependency in dependencies:
        try:
            missing = dependency.missing_from(importlib.import_module(dependency.module))
        except ImportError:  # then no test can use it either
            missing = ["the module"] if dependency.is_standard else []
        if missing:
            found.append((dependency.complaint(f"{', '.join(missing)} is missing"), dependency.is_vital))
    return found


def check_imported() -> list[tuple[str, bool]]:
    """Check the modules of pytest, which has imported them by the time that a session starts."""
    return check(
        [
            dependency
            for dependency in TABLE
            if "pytest" in dependency.module and dependency.module in sys.modules
        ]
    )


def main() -> None:
    """Print the complaints for `doctor`, which asks from another interpreter."""
    import json

    print(json.dumps(check(list(TABLE))))


def _has(owner: object, path: list[str]) -> bool:
    """An attribute of instances counts if the class declares it, or one of its methods names it."""
    name, *rest = path
    if hasattr(owner, name):
        return not rest or _has(getattr(owner, name), rest)
    methods = [getattr(owner, "__init__", None), *(vars(owner).values() if isinstance(owner, type) else ())]
    named = (getattr(getattr(method, "__code__", None), "co_names", ()) for method in methods)
    return name in getattr(owner, "__annotations__", ()) or any(name in names for names in named)
