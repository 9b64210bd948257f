"""A checkout of our own, in which a repository's commits are tried. The user's checkout is only read."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from ci_lib.host.bisecting import NotRunnable
from ci_lib.model.errors import UsageError
from ci_lib.model.text import headline


def git(folder: Path, *words: str) -> str:
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        done = subprocess.run(["git", *words], cwd=folder, env=env, capture_output=True, check=False)
    except FileNotFoundError:
        raise UsageError("Bisecting commits needs git. Install it.") from None
    if done.returncode:
        raise UsageError(f"`git {' '.join(words)}` failed: {headline(done.stderr.decode(errors='replace'))}")
    return os.fsdecode(done.stdout).strip()


def commits(root: Path, good: str, bad: str) -> list[str]:
    """From `good` to `bad`, by first parents: a merge counts as one change."""
    first, last = (
        git(root, "rev-parse", "--verify", "--end-of-options", f"{one}^{{commit}}") for one in (good, bad)
    )
    if first == last or git(root, "rev-list", "-1", f"{last}..{first}"):
        raise UsageError(f"{good} is no ancestor of {bad}. --good names the older commit.")
    return [first, *git(root, "rev-list", "--first-parent", "--reverse", f"{first}..{last}").split()]


class Worktree:
    def __init__(self, root: Path, scratch: Path) -> None:
        self._source = Path(git(root, "rev-parse", "--show-toplevel"))
        self._top, self._commit = scratch / self._source.name, ""
        self.root = self._top / root.resolve().relative_to(self._source)
        git(root, "clone", "--quiet", "--shared", "--no-checkout", str(self._source), str(self._top))

    def check_out(self, commit: str) -> None:
        """Nothing that another commit has built stays."""
        if commit == self._commit:
            return
        self._commit = ""
        try:
            git(self._top, "checkout", "--quiet", "--force", "--detach", commit)
            git(self._top, "clean", "--quiet", "-ffdx")
            if (self._top / ".gitmodules").exists():
                git(self._top, "submodule", "update", "--init", "--recursive", "--force")
        except UsageError as error:
            raise NotRunnable(str(error)) from None
        if not self.root.is_dir():
            raise NotRunnable(f"it has no folder {self.root.name}")
        self._commit = commit

    def python_path(self, given: str) -> str:
        """Ahead of the user's own checkout, which may be installed with `pip install -e`."""
        entries = [Path(entry).resolve() for entry in given.split(os.pathsep) if entry]
        moved = (
            self._top / one.relative_to(self._source) if one.is_relative_to(self._source) else one
            for one in entries
        )
        return os.pathsep.join(map(str, dict.fromkeys((*moved, self.root / "src", self.root, self._top))))
