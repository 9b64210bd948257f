"""Giving Ascend chips to a container, with or without Huawei's Docker runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ci_lib.devices.family import Access
from ci_lib.model.mounts import Mount

RUNTIME = "ascend"
_SHARED_NODES = ("davinci_manager", "devmm_svm", "hisi_hdc", "ummu", "uburma")
_DRIVER = (
    "usr/local/Ascend/driver/lib64",
    "usr/local/dcmi",
    "usr/local/bin/npu-smi",
    "usr/local/sbin/npu-smi",
)
_DRIVER_RECORDS = ("usr/local/Ascend/driver/version.info", "etc/ascend_install.info")  # no runtime adds these


def access(numbers: Sequence[str], has_runtime: bool, host: Path) -> Access:
    nodes = [host / f"dev/davinci{number}" for number in numbers]
    nodes += [node for name in _SHARED_NODES if (node := host / "dev" / name).exists()]
    groups = tuple(sorted({str(node.stat().st_gid) for node in nodes if node.exists()} - {"0"}))

    def mounts(*paths: str) -> tuple[Mount, ...]:
        return tuple(Mount(str(host / path), f"/{path}", True) for path in paths if (host / path).exists())

    if has_runtime:
        env = {"ASCEND_VISIBLE_DEVICES": ",".join(numbers)}
        return Access(groups=groups, mounts=mounts(*_DRIVER_RECORDS), runtime=RUNTIME, env=env)
    pairs = tuple(f"{node}:/dev/{node.name}" for node in nodes)
    return Access(pairs, groups, mounts(*_DRIVER, *_DRIVER_RECORDS))
