"""What torch_npu's libraries need of CANN and of torch, read from the files themselves."""

from __future__ import annotations

import contextlib
import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ci_lib.model.errors import UsageError

_C_NAME = (
    rb"(?:acl[a-zA-Z]|rt[A-Z]|Hccl[A-Z]|Lccl[A-Z]|Lcal[A-Z]|Aml[A-Z]|Msprof[A-Z]|mspti[A-Z]|hal[A-Z]|dcmi)\w+"
)
# A library is also linked to the C++ of the graph engine and of ATB, and to CANN's bounded string functions.
_LINKED = re.compile(_C_NAME + rb"|_Z(?:N|NK|TVN|TIN)(?:2ge|3atb)\w+|[a-z]+_s")
# A name that is looked up while the program runs is a string, or the end of a longer one.
_LOOKED_UP = re.compile(rb"(?<!\w)(" + _C_NAME + rb")\0")
_PYBIND11 = re.compile(rb"__pybind11_internals_(\w+?)_*\0")
_DYNAMIC_SYMBOLS = 11


@dataclass(frozen=True)
class _Section:
    name: int
    kind: int
    start: int
    size: int
    link: int


def wanted_by(libraries: Iterable[Path]) -> set[str]:
    wanted: set[bytes] = set()
    defined: set[bytes] = set()
    for library in libraries:
        with _mapped(library) as image:
            sections = _sections(image)
            for name, is_defined in _dynamic_symbols(image, sections):
                if _LINKED.fullmatch(name):
                    (defined if is_defined else wanted).add(name)
            wanted.update(_LOOKED_UP.findall(_constants(image, sections)))
    names = {name.decode() for name in wanted - defined}
    # torch_npu joins the name of an operator's first half from two strings in some places.
    operators = {name.removesuffix("GetWorkspaceSize") for name in names if name.startswith("aclnn")}
    return names | operators | {f"{name}GetWorkspaceSize" for name in operators}


def pybind11_interfaces(library: Path) -> set[str]:
    """Two libraries share their Python classes only if pybind11 has given them the same name for that."""
    with _mapped(library) as image:
        return {name.decode() for name in _PYBIND11.findall(_constants(image, _sections(image)))}


@contextlib.contextmanager
def _mapped(library: Path) -> Iterator[mmap.mmap]:
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            yield image
    except (ValueError, IndexError, struct.error) as error:
        raise UsageError(f"{library} is damaged: {error}. Install its package again.") from None


def _sections(image: mmap.mmap) -> list[_Section]:
    if image[:6] != b"\x7fELF\x02\x01":
        raise ValueError("it is not a 64-bit library")
    table, size, count = struct.unpack_from("<Q10xHH", image, 40)
    return [_Section(*struct.unpack_from("<II16xQQI", image, table + size * index)) for index in range(count)]


def _content(image: mmap.mmap, section: _Section) -> bytes:
    return image[section.start : section.start + section.size]


def _dynamic_symbols(image: mmap.mmap, sections: list[_Section]) -> Iterable[tuple[bytes, bool]]:
    for section in sections:
        if section.kind == _DYNAMIC_SYMBOLS:
            names = _content(image, sections[section.link])
            for name, home in struct.iter_unpack("<I2xH16x", _content(image, section)):
                yield names[name : names.index(0, name)], home != 0


def _constants(image: mmap.mmap, sections: list[_Section]) -> bytes:
    names = _content(image, sections[struct.unpack_from("<H", image, 62)[0]])
    return b"".join(
        _content(image, section) for section in sections if names.startswith(b".rodata", section.name)
    )
