"""What a container needs of its host to use exactly these devices."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ci_lib.model.hardware.devices import Device
from ci_lib.model.pipeline import Mount

_SHARED_NODES = ("davinci_manager", "devmm_svm", "hisi_hdc", "ummu", "uburma")
_DRIVER = (
    "usr/local/Ascend/driver/lib64",
    "usr/local/dcmi",
    "usr/local/bin/npu-smi",
    "usr/local/sbin/npu-smi",
)
_DRIVER_RECORDS = ("usr/local/Ascend/driver/version.info", "etc/ascend_install.info")  # no runtime adds these


@dataclass(frozen=True)
class Access:
    nodes: tuple[str, ...] = ()  # host:container
    groups: tuple[str, ...] = ()  # that own the nodes
    mounts: tuple[Mount, ...] = ()
    gpus: tuple[str, ...] = ()
    runtime: str | None = None
    env: dict[str, str] = field(default_factory=dict)


def access_to(
    backend: str, devices: Sequence[Device], runtimes: Collection[str], host: Path = Path("/")
) -> Access:
    numbers = [str(device.id if device.physical_id is None else device.physical_id) for device in devices]
    # An image may ask for every device in these variables, and a default runtime would oblige.
    env = {f"{name.upper()}_VISIBLE_DEVICES": "void" for name in ("ascend", "nvidia") if name in runtimes}
    if not devices:
        return Access(env=env)
    if backend == "nccl":
        return Access(gpus=tuple(numbers), env={**env, "NVIDIA_VISIBLE_DEVICES": ",".join(numbers)})

    nodes = [host / f"dev/davinci{number}" for number in numbers]
    nodes += [node for name in _SHARED_NODES if (node := host / "dev" / name).exists()]
    groups = tuple(sorted({str(node.stat().st_gid) for node in nodes if node.exists()} - {"0"}))

    def mounts(*paths: str) -> tuple[Mount, ...]:
        return tuple(Mount(str(host / path), f"/{path}", True) for path in paths if (host / path).exists())

    if "ascend" in runtimes:
        env["ASCEND_VISIBLE_DEVICES"] = ",".join(numbers)
        return Access(groups=groups, mounts=mounts(*_DRIVER_RECORDS), runtime="ascend", env=env)
    pairs = tuple(f"{node}:/dev/{node.name}" for node in nodes)
    return Access(pairs, groups, mounts(*_DRIVER, *_DRIVER_RECORDS), env=env)
