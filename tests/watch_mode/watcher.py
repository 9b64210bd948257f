"""A running `ci-lib test --watch`, and the ways in which editors save a file."""

import os
import re

from tests.support import read_junit, wait_until

WAITING = "waiting for a file to be saved"


class Watcher:
    def __init__(self, project, *args, **options):
        self.process = project.start("test", "--watch", *args, **options)
        self._read_to = 0
        self.output = ""  # of the rounds up to the last wait

    def wait(self):
        """Return the outcomes once the command has come to rest."""

        def new_output():
            text = self.process.log.read_text(errors="replace")[self._read_to :]
            assert self.process.poll() is None, text
            return text if WAITING in text else ""

        self.output = wait_until(new_output, "the round to end")
        self._read_to += len(self.output)
        print(self.output)  # shown if the test fails
        return {name: case.outcome for name, case in read_junit(self.process.junit).items()}

    @property
    def causes(self):
        """What has started each of those rounds, but for the command's first."""
        return re.findall(r"^changed: (.*)", self.output, re.MULTILINE)


def in_place(path, text):
    path.write_text(text)


def by_rename(path, text):
    new = path.with_name(f"{path.name}.tmp.1234")
    new.write_text(text)
    new.replace(path)


def as_vim(path, text):
    swap, probe, backup = (path.with_name(name) for name in (f".{path.name}.swp", "4913", f"{path.name}~"))
    swap.write_text(text)
    probe.touch()
    probe.unlink()
    if path.exists():
        path.rename(backup)
    path.write_text(text)


def in_the_same_second(path, text):
    """Python's bytecode cannot tell this save from the last, if their sizes agree."""
    new = path.with_name(f".{path.name}.new")
    new.write_text(text)
    if path.exists():
        os.utime(new, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    new.replace(path)


SAVES = (in_place, by_rename, as_vim, in_the_same_second)
