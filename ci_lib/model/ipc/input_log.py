"""The log in which one process lists what it depends on. Every recording process imports this.

An entry is a kind, a detail, a space, a subject and a NUL. The logs of a job are in one folder, with a
file for each gang that lists the logs of its processes.
"""

from __future__ import annotations

import os
import stat
from binascii import crc32

FORKED = "P"  # the parent's log; the detail is the size that it had
BEGAN = "B"  # the pid of a Python program that records
STARTED = "S"  # a Python program that must record; the detail is its pid
COMPLETE = "C"  # the log lists every function that has run
DOUBT = "?"  # something that cannot be followed, in words
IMPORTED = "I"  # a source file
EXECUTED = "X"  # a source file that ran, and not as an import
RAN = "F"  # a source file; the detail is the first line of a function
WHOLE = "W"  # a source file of which any function may have run
COLLECTED = "K"  # a source file that was imported when pytest had collected
LIBRARY = "L"  # the same for a library that may change others, by its name
SEARCHED = "D"  # a folder in which modules were looked for
SOUGHT = "M"  # a module, after its package's folder if it has one
READ = "R"  # a path; the detail is its state
CHECKED = "E"  # the same, for a path that was only looked at
LISTED = "N"  # a folder; the detail stands for its names
MADE = "O"  # a path that the process has made, or emptied
NATIVE = "Z"  # a shared library
VARIABLE = "V"

# A path's state is one of these, or the size of a file. NEW: a file that was changed since the job began.
ABSENT, FOLDER, NEW = "absent", "folder", "new"
_NEVER_LISTED = ("__pycache__", ".pytest_cache", "ci-results", "ci-previous", ".coverage", ".git")
_stat, _listdir = os.stat, os.listdir  # tests patch the module, and so does the recorder


def folder_in(scratch: str) -> str:
    return f"{scratch}/inputs"


def members_file(folder: str, gang: str) -> str:
    return f"{folder}/gang-{gang.rpartition('/')[2]}"


def start_file(folder: str) -> str:
    """Made when the job begins. A process that cannot write its log removes it."""
    return f"{folder}/start"


def state_of(path: str, job_began: int) -> str:
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISDIR(found.st_mode):
        return FOLDER
    return NEW if found.st_ctime_ns > job_began or not stat.S_ISREG(found.st_mode) else str(found.st_size)


def listing_of(folder: str) -> str:
    try:
        names = sorted(name for name in _listdir(folder) if name not in _NEVER_LISTED)
    except (OSError, ValueError):
        return ABSENT
    return f"{len(names)}:{crc32(os.fsencode('/'.join(names))):x}"
