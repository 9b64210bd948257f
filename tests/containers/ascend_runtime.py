#!/usr/bin/env python3
"""A stand-in for the Ascend Docker Runtime: runc, with a node for each chip in ASCEND_VISIBLE_DEVICES."""

import json
import os
import shutil
import sys
from pathlib import Path

if "create" in sys.argv:
    path = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
    config = json.loads(path.read_text())
    env = dict(entry.split("=", 1) for entry in config["process"]["env"])
    like_null = {"type": "c", "major": 1, "minor": 3, "fileMode": 0o666}
    numbers = filter(str.isdecimal, env.get("ASCEND_VISIBLE_DEVICES", "").split(","))
    nodes = [{"path": f"/dev/davinci{number}", **like_null} for number in numbers]
    config["linux"]["devices"] = [*(config["linux"].get("devices") or ()), *nodes]
    path.write_text(json.dumps(config))
os.execv(shutil.which("runc") or "/usr/sbin/runc", ["runc", *sys.argv[1:]])
