"""What users say about their training: the `trains_like` marker, and how they have split a parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.suite import MAX_RANKS
from ci_lib.model.training import Likeness

_OPTIONS = ("ranks", "device", "baseline")
_FORMS = 'Write trains_like(ranks=1), trains_like(device="cpu") or trains_like(baseline=True).'
_ATTRIBUTE = "_ci_lib_mark"


def parse_marker(test: str, args: Sequence[object], options: Mapping[str, Any]) -> Likeness:
    for name in sorted(options.keys() - _OPTIONS):
        raise UsageError(f"`trains_like` has no option {name!r}. {suggest(name, _OPTIONS)}")
    if args or not options:
        raise UsageError(f"`trains_like` needs a reference, by name. {_FORMS}")
    ranks = options.get("ranks", 0)
    if "ranks" in options and (type(ranks) is not int or not 1 <= ranks <= MAX_RANKS):
        raise UsageError(f"`trains_like` takes `ranks` from 1 to {MAX_RANKS}, not {ranks!r}.")
    if str(options.get("device", "cpu")) != "cpu":
        raise UsageError(
            f'`trains_like` takes only device="cpu", not {options["device"]!r}. '
            "To compare two kinds of device, use `ci-lib compare` with two cells."
        )
    if "baseline" in options and (options["baseline"] is not True or len(options) > 1):
        raise UsageError(f"`trains_like` takes baseline=True, with no other option. {_FORMS}")
    return Likeness(test, ranks, "device" in options, "baseline" in options)


@dataclass(frozen=True)
class Mark:
    name: str = ""
    dim: int | None = None
    index: int = 0  # of this rank's part
    parts: int = 1
    blocks: int = 1


def mark_parameter(
    parameter: Any, *, split: int | None = None, group: Any = None, blocks: int = 1, name: str = ""
) -> None:
    """Tell the comparison of training runs what a parameter is a part of. It changes nothing else.

    `split` is the dimension along which the ranks of `group` hold equal parts, in their order. With `blocks`,
    the whole is that many blocks that are each split, as in a fused QKV. `name` replaces the model's name for it.
    """
    __tracebackhide__ = True
    if type(blocks) is not int or blocks < 1 or not isinstance(name, str):
        raise ValueError("`blocks` must be a whole number from 1, and `name` a text.")
    mark = Mark(name)
    if split is not None:
        import torch.distributed as dist

        if type(split) is not int or not -parameter.ndim <= split < parameter.ndim:
            raise ValueError(f"A parameter of shape {tuple(parameter.shape)} has no dimension {split!r}.")
        if parameter.shape[split] % blocks:
            raise ValueError(
                f"Its {parameter.shape[split]} rows along {split} are not {blocks} equal blocks."
            )
        index, parts = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
        if index < 0:
            raise ValueError("This rank is not in `group`. Name the group that shares the parameter.")
        mark = Mark(name, split % parameter.ndim, index, parts, blocks)
    setattr(parameter, _ATTRIBUTE, mark)


def mark_of(parameter: Any) -> Mark:
    return getattr(parameter, _ATTRIBUTE, None) or Mark()
