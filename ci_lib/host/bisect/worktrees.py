"""A checkout of our own, in which a repository's commits are tried. The user's checkout is only read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ci_lib.host.bisect.search import NotRunnable
from ci_lib.host.git import GitError, git
from ci_lib.model.errors import UsageError


def _entries(folder: Path, command: str, *words: str) -> list[str]:
    return list(filter(None, git(folder, command, "-z", *words).split("\0")))


def commit_of(root: Path, revision: str) -> str:
    return git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def summary(root: Path, commit: str) -> str:
    return git(root, "log", "-1", "--no-show-signature", "--date=short", "--format=%h %s (%an, %ad)", commit)


def commits(root: Path, good: str, bad: str) -> list[str]:
    """Return the commits from `good` to `bad`, by first parents: a merge counts as one change."""
    first, last = commit_of(root, good), commit_of(root, bad)
    if first == last or git(root, "rev-list", "-1", f"{last}..{first}"):
        raise UsageError(f"{good} is no ancestor of {bad}. --good names the older commit.")
    return [first, *git(root, "rev-list", "--first-parent", "--reverse", f"{first}..{last}").split()]


class Worktree:
    def __init__(self, root: Path, scratch: Path) -> None:
        self.source = Path(git(root, "rev-parse", "--show-toplevel"))
        self.top, self.commit = scratch.resolve() / self.source.name, ""
        self.root = self.top / root.resolve().relative_to(self.source)
        flags = ("--quiet", "--shared", "--no-checkout", "--origin=origin")
        git(root, "clone", *flags, str(self.source), str(self.top))
        self._copy_remotes()

    def _copy_remotes(self) -> None:
        """Submodules come from where the user's do. A relative URL starts from that of the remote."""
        try:
            url = git(self.source, "ls-remote", "--get-url")
        except GitError:  # with no remote it starts from the checkout, as ours does already
            url = ""
        if url.startswith(("./", "../")):
            url = os.path.normpath(self.source / url)
        if url:
            git(self.top, "config", "remote.origin.url", url)
        for setting in _entries(self.source, "config", "--local", "--list"):
            name, _, value = setting.partition("\n")
            if re.fullmatch(r"submodule\..+\.url|url\..+\.insteadof|protocol\..*allow", name):
                git(self.top, "config", "--add", name, value)

    def check_out(self, commit: str) -> None:
        """Nothing that another commit has built stays."""
        if commit == self.commit:
            return
        self.commit = ""
        try:
            git(self.top, "checkout", "--quiet", "--force", "--detach", commit)
            git(self.top, "clean", "--quiet", "-ffdx")
            if (self.top / ".gitmodules").exists():
                flags = ("--init", "--recursive", "--force", "--checkout")
                git(self.top, "submodule", "--quiet", "update", *flags)
                git(self.top, "submodule", "--quiet", "foreach", "--recursive", "git clean --quiet -ffdx")
        except GitError as error:
            raise NotRunnable(str(error)) from None
        if not self.root.is_dir():
            raise NotRunnable(f"it has no folder {self.root.name}")
        self.commit = commit

    def files(self) -> list[str]:
        """Return the files of the commit that is checked out, from the top of the repository."""
        return _entries(self.top, "ls-files", "--recurse-submodules")

    def users_folders(self) -> set[Path]:
        """Return the folders of the user's checkout that have tracked files. An environment there has none."""
        names = _entries(self.source, "ls-files", "--recurse-submodules")
        return {self.source / folder for folder in set(map(os.path.dirname, names))}

    def changes(self, first: str, last: str) -> set[str]:
        """Return the files and submodules that any of the commits after `first` has changed."""
        flags = ("--first-parent", "-m", "--name-only", "--no-renames", "--format=")
        return {name.strip("\n") for name in _entries(self.top, "log", *flags, f"{first}..{last}")}

    def in_trial(self, test: str) -> str:
        """A test in the user's checkout stands for the commit's own. One elsewhere is the same for all commits."""
        name, colons, rest = test.partition("::")
        path = Path(os.path.normpath(self.source / self.root.relative_to(self.top) / name))
        path = path if path.is_relative_to(self.source) else path.resolve()
        is_inside = path.is_relative_to(self.source)
        return (os.path.relpath(self._moved(path), self.root) if is_inside else str(path)) + colons + rest

    def python_path(self, given: Iterable[str], installed: Iterable[str]) -> str:
        """The commit's folders come ahead of the user's own, which `pip install -e` may have put on the path."""
        tracked = {path for folder in self.users_folders() for path in (folder, *folder.parents)}
        paths = [Path(entry).resolve() for entry in given if entry]
        paths += (path for entry in installed if (path := Path(entry).resolve()) in tracked)
        usual = (self.root / "src", self.root, self.top)
        return os.pathsep.join(map(str, dict.fromkeys((*map(self._moved, paths), *usual))))

    def _moved(self, path: Path) -> Path:
        return self.top / path.relative_to(self.source) if path.is_relative_to(self.source) else path
