#!/usr/bin/env python3
"""Stands in for GitHub's artifact and cache actions, which act would fetch. It keeps all in a folder."""

import fnmatch
import json
import shutil
import sys
from pathlib import Path

STORE = Path("/store")


def upload(name, path, **_):
    for file in filter(Path.exists, map(Path, path.splitlines())):
        (STORE / "artifacts" / name).mkdir(parents=True, exist_ok=True)
        for member in file.iterdir() if file.is_dir() else [file]:
            shutil.copy(member, STORE / "artifacts" / name)


def download(pattern, path, **_):
    for artifact in STORE.glob("artifacts/*"):
        if any(fnmatch.fnmatchcase(artifact.name, choice) for choice in pattern.strip("{}").split(",")):
            shutil.copytree(artifact, path, dirs_exist_ok=True)


def save(key, path, **_):
    for file in filter(Path.exists, map(Path, path.splitlines())):
        (STORE / "caches" / key / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, STORE / "caches" / key / file)


def restore(**inputs):
    for cache in sorted(STORE.glob(f"caches/{inputs['restore-keys']}*"))[-1:]:
        shutil.copytree(cache, ".", dirs_exist_ok=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
