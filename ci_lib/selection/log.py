"""The log in which one process lists what it depends on. Every traced process imports this.

An entry is a kind, a subject and a detail, each followed by a NUL. The logs of a job are in one folder, with a
file for each gang that lists the logs of its processes. Paths have their links resolved.
"""

from __future__ import annotations

import os
import posix  # its functions are those of `os`, which tests patch, and so does the tracer
import stat
import sys
from binascii import crc32

FORKED = "forked"  # the parent's log; the detail is the size that it had
BEGAN = "began"  # the pid of a Python program that is traced
STARTED = "started"  # a Python program that must be traced; the detail is its pid
PROGRAM = "program"  # the name of a program that is not Python, and so cannot be traced
HELPER = "helper"  # it runs no test until a later BEGAN, so it may be killed
COMPLETE = "complete"  # the log lists every function that has run
DOUBT = "doubt"  # something that cannot be followed, in words
COLLECTED = "collected"  # pytest has imported all test files here; the detail is `sys.path`
SOURCE = "source"  # a file whose top level has run
RAN = "ran"  # a source file; the detail is the first line of a function
WHOLE = "whole"  # a source file of which any function may have run
SEARCHED = "searched"  # a folder in which modules were looked for
SOUGHT = "sought"  # a module's last name; the detail is its package's folder, if it has one
READ = "read"  # a path; the detail is its state
CHECKED = "checked"  # the same, for a path that was only looked at
LISTED = "listed"  # a folder; the detail stands for its entries
SCANNED = "scanned"  # the same, for a folder in which our own session looked for tests
MADE = "made"  # a path that the process has made, or emptied; the detail may be OUTPUT
NATIVE = "native"  # a shared library
VARIABLE = "variable"  # a name, or EVERY_VARIABLE

OUTPUT = "output"  # a test has written all of this file
EVERY_VARIABLE = "*"
METADATA = "(metadata)"  # as the name of a module, it stands for all descriptions of distributions
# A path's state is one of these, a link's target, or a file's size. NEW: a file that has changed during the job.
ABSENT, FOLDER, SPECIAL, NEW = "absent", "folder", "special", "new"

STANDARD_LIBRARY, OUR_PACKAGE = os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__))
_MADE_BY_RUNS = ("__pycache__", ".pytest_cache", "ci-results", "ci-previous")


def folder_in(scratch: str) -> str:
    return f"{scratch}/inputs"


def members_file(folder: str, gang: str) -> str:
    return f"{folder}/gang-{gang.rpartition('/')[2]}"


def start_file(folder: str) -> str:
    """It is made when the job begins. A process that cannot write its log removes it."""
    return f"{folder}/start"


def create(scratch: str, root: str, results: str) -> str:
    """Make a job's folder of logs, and return it.

    The start file names the folders that are not traced: the job's own, and those that the settings cover.
    """
    folder, project = folder_in(scratch), f"{os.path.realpath(root)}/"
    covered = (scratch, results, STANDARD_LIBRARY, OUR_PACKAGE, *package_folders())
    spellings = {f"{spell(path)}/" for path in covered for spell in (os.path.abspath, os.path.realpath)}
    os.mkdir(folder)
    with open(start_file(folder), "wb") as file:
        file.write(os.fsencode("\0".join(path for path in spellings if not project.startswith(path))))
    return folder


def package_folders() -> list[str]:
    names = ("site-packages", "dist-packages")
    return [entry for entry in sys.path if os.path.basename(entry) in names and os.path.isdir(entry)]


def state_of(path: str, job_began: int) -> str:
    try:
        found = posix.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            return f"link to {posix.readlink(path)}"
    except (OSError, ValueError):
        return ABSENT
    if not stat.S_ISREG(found.st_mode):
        return FOLDER if stat.S_ISDIR(found.st_mode) else SPECIAL
    if found.st_ctime_ns > job_began:
        return NEW
    return f"{found.st_size} {'program' if found.st_mode & stat.S_IXUSR else 'file'}"


def is_file(state: str) -> bool:
    """Say whether it is the state of a file that is as the job found it."""
    return state[0].isdecimal()


def listing_of(folder: str) -> str:
    try:
        with posix.scandir(folder) as entries:
            names = sorted(
                (entry.name, entry.is_dir()) for entry in entries if entry.name not in _MADE_BY_RUNS
            )
    except (OSError, ValueError):
        return ABSENT
    return f"{len(names)}:{crc32(ascii(names).encode()):x}"
