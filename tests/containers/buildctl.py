#!/usr/bin/env python3
"""Stands in for buildctl, which no package here offers. The BuildKit in the test engine does the real work."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["build"])
parser.add_argument("--frontend", choices=["dockerfile.v0"], required=True)
parser.add_argument("--progress")
parser.add_argument("--output")
parser.add_argument("--secret", action="append", default=[])
for flag in ("--local", "--opt"):
    parser.add_argument(flag, action="append", type=lambda text: text.split("=", 1))
args = parser.parse_args()
folders, options = dict(args.local), dict(args.opt)

docker = ["/usr/bin/docker", "--host", os.environ["BUILDKIT_HOST"]]
build = [*docker, "build", "--progress=plain", "--network=none", f"--platform={options['platform']}"]
build += [
    f"--build-arg={name[10:]}={value}" for name, value in options.items() if name.startswith("build-arg:")
]
build += [f"--secret={secret}" for secret in args.secret]
build += ["--pull"] * (options.get("image-resolve-mode") == "pull")
build += ["--file", f"{folders['dockerfile']}/{options['filename']}", folders["context"]]
output = dict(part.split("=", 1) for part in args.output.split(",")) if args.output else {}
commands = [[*build, f"--tag={output['name']}"] if output else build]
commands += [[*docker, verb, output["name"]] for verb in ("push", "rmi") if output.get("push") == "true"]
sys.exit(any(subprocess.call(command, env={**os.environ, "DOCKER_BUILDKIT": "1"}) for command in commands))
