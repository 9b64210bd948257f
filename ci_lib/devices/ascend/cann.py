"""The versions of CANN, its modules and the driver, from the files that their installers leave."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

from ci_lib.model.hardware.versions import cann_module

_ROOTS = ("/usr/local/Ascend", "~/Ascend")
_HOMES = ("cann", "ascend-toolkit/latest", "nnae/latest")  # from 8.5 on; before; before, without a toolkit
_INSTALL_RECORD = "/etc/ascend_install.info"

_KNOWN_MODULES = (
    "acl_extend aoe asc_devkit asc_tools ascendnpu_ir bisheng_compiler compiler dflow_executor dvpp "
    "ge_compiler ge_executor graph_autofusion hccl hcomm hixl metadef ncs oam_tools opbase opp opp_kernel "
    "ops_cv ops_legacy ops_math ops_nn ops_transformer pto_isa pyacl runtime tbe_tik test_ops toolkit"
)
KNOWN_MODULES = _KNOWN_MODULES.split()

# From 8.5 on, the module names that torch_npu has always taken stand for these packages.
_PACKAGES = {
    "compiler": "bisheng_compiler",
    "toolkit": "oam_tools",
    "opp": "ops_legacy",
    "opp_kernel": "ops_legacy",
}


def cann_versions() -> dict[str, str]:
    """Read the install that the environment names, even a broken one: torch_npu would use no other."""
    if named := os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME"):
        return versions_in(Path(named))
    homes = (Path(os.path.expanduser(root), home) for root in _ROOTS for home in _HOMES)
    return next(filter(None, map(versions_in, homes)), {})


def versions_in(home: Path) -> dict[str, str]:
    modules = {**_old_modules(home), **_new_modules(home)}
    records = (
        home / f"{platform.machine()}-linux/ascend_toolkit_install.info",
        *sorted(home.glob("*-linux/ascend_toolkit_install.info")),
        *sorted(home.glob("ascend_*_install.info")),
    )
    stated = (*(_fields(record).get("version") for record in records), modules.get("cann.runtime"))
    cann = next(filter(None, stated), None)
    return {"cann": cann, **modules} if cann else modules


def driver_version() -> str | None:
    root = _fields(Path(_INSTALL_RECORD)).get("Driver_Install_Path_Param") or _ROOTS[0]
    return _fields(Path(root, "driver/version.info")).get("Version")


def _old_modules(home: Path) -> dict[str, str]:
    """version.cfg has lines such as hccl_running_version=[inner number:release]."""
    return {
        cann_module(key.removesuffix("_running_version")): found[1]
        for key, value in _fields(home / "version.cfg").items()
        if key.endswith("_running_version") and (found := re.search(r":([^\]]+)\]", value))
    }


def _new_modules(home: Path) -> dict[str, str]:
    modules = {
        cann_module(path.parent.name): version
        for path in sorted(home.glob("share/info/*/version.info"))
        if (version := _fields(path).get("Version"))
    }
    aliases = {cann_module(name): modules.get(cann_module(package)) for name, package in _PACKAGES.items()}
    return {**{name: version for name, version in aliases.items() if version}, **modules}


def _fields(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip().strip('"') for key, _, value in (s.partition("=") for s in lines)}
