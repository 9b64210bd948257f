"""What a source text suggests, for a program that has not run yet. A wrong guess costs only time."""

from __future__ import annotations

import re
from types import CodeType

_ON_IMPORT = {"torch": r"\btorch\b", "torch._dynamo": r"\btorch\.testing\._internal\b"}
# What torch imports only when it is first used, and takes a second or more.
_ON_USE = {
    "torch._dynamo": r"\boptim(?:\.| import )(?:SGD|Ada\w+|RMSprop)\b|\btorch\.compile\(",
    "torch.distributed.tensor": r"(?<!kit\.)\bassert_close\(",
}
SLOW_MODULES = frozenset((*_ON_IMPORT, *_ON_USE))
_STARTING_NAMES = {"spawn", "start_processes", "Process", "Pool", "ProcessPoolExecutor", "get_context"}


def on_import(source: str) -> list[str]:
    return [module for module, sign in _ON_IMPORT.items() if re.search(sign, source)]


def on_use(source: str) -> list[str]:
    return [module for module, sign in _ON_USE.items() if re.search(sign, source)]


def prepares_for_torch(source: str) -> bool:
    """Say whether the source seems to change, before it imports torch, what that import depends on."""
    first = re.search(r"\b(?:import|from) torch\b", source)
    changes = (
        r"(?m)^[^#\s].*(?:environ(?:\[.*\] *=[^=]|\.setdefault|\.update)|putenv|sys\.modules\[|meta_path)"
    )
    return bool(first and re.search(changes, source[: first.start()]))


def starts_processes(source: str) -> bool:
    return bool(re.search(r"(?i)multiprocess|subprocess|spawn|torchrun|launch|ProcessPool", source))


def code_starts_processes(code: CodeType) -> bool:
    return not _STARTING_NAMES.isdisjoint(code.co_names)


def launchers_of(program: str) -> str:
    """Return the name under which it is recorded that some of the program's `spawn` children start children."""
    return f"{program} (launchers)"
