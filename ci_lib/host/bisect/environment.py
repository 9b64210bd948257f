"""A virtual environment on top of the user's, for the `setup` of a bisection's trials to install into."""

from __future__ import annotations

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from ci_lib.execution import local
from ci_lib.model.errors import UsageError
from ci_lib.model.text import headline

_SECONDS = 120
_PATH = "import json, sys; print(json.dumps(sys.path[1:]))"
_SITES = """\
import json, site
print(json.dumps(([site.getusersitepackages()] if site.ENABLE_USER_SITE else []) + site.getsitepackages()))"""
# pip writes the second form where the interpreter's path is long, or has a space.
_PYTHON_SCRIPT = re.compile(rb"#![^\n]*python[^\n]*\n|#!/bin/sh\n'''exec' [^\n]*python[^\n]*\n' '''\n")


class TrialEnvironment:
    def __init__(self, named: str | None, folder: Path) -> None:
        self._named, self._folder = named, folder

    @functools.cached_property
    def _users_python(self) -> str:
        return local.choose_python(self._named)

    @property
    def users_path(self) -> list[str]:
        return self._ask(_PATH)

    def activate(self) -> str:
        """Make the environment if need be, and return its interpreter, which can import all that the user's can."""
        python = self._folder / "bin" / "python"
        if not self._folder.exists():
            self._run("-m", "venv", "--without-pip", str(self._folder))
            [site] = self._folder.glob("lib/*/site-packages")
            # Such files are read in the order of their names, and what `setup` installs must come first.
            lines = (f"import site; site.addsitedir({folder!a})\n" for folder in self._ask(_SITES))
            (site / "~user.pth").write_text("".join(lines))
            self._add_commands(python)
        os.environ["VIRTUAL_ENV"] = str(self._folder)  # uv and poetry go by this
        return str(python)

    def discard(self) -> None:
        """Nothing that another commit has installed stays."""
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def _add_commands(self, python: Path) -> None:
        """The user's own commands, such as pip and torchrun, would start the user's interpreter."""
        commands = dict.fromkeys(("pip", "pip3"), "-m pip")
        for path in Path(self._users_python).parent.iterdir():
            if path.is_file() and os.access(path, os.R_OK | os.X_OK):
                with path.open("rb") as file:
                    if _PYTHON_SCRIPT.match(file.read(4096)):
                        commands[path.name] = shlex.quote(str(path))
        for name, words in commands.items():
            if not os.path.lexists(command := python.with_name(name)):
                command.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(str(python))} {words} "$@"\n'))
                command.chmod(0o755)

    def _ask(self, code: str) -> list[str]:
        return list(json.loads(self._run("-c", code).splitlines()[-1]))

    def _run(self, *words: str) -> str:
        command = [self._users_python, "-E", *words]
        try:
            done = subprocess.run(
                command, cwd=self._folder.parent, capture_output=True, timeout=_SECONDS, check=True
            )
        except subprocess.SubprocessError as error:
            complaint = headline((getattr(error, "stderr", None) or b"no answer").decode(errors="replace"))
            raise UsageError(
                f"{command[0]} cannot prepare the trials ({complaint}). Name another --python."
            ) from None
        return done.stdout.decode(errors="replace")
