"""What each of torch's `c10d` operators moves, read from its arguments.

Each function of `OPERATORS` gets them and the group. It returns one of the tensors,
the element counts that this rank gives, and those that it takes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ci_lib.collectives.records import NOBODY

Counts = tuple[int, ...]
Sizes = tuple[Any, Counts, Counts]


def _total(tensors: Sequence[Any]) -> Counts:
    return (tensors[0].numel(),) if len(tensors) == 1 else (sum(_each(tensors)),)


def _each(tensors: Sequence[Any]) -> Counts:
    return tuple([tensor.numel() for tensor in tensors])


def _per_member(lists: Sequence[Sequence[Any]]) -> Counts:
    return _each(lists[0]) if len(lists) == 1 else ()


def _first_list(args: Sequence[Any], group: Any) -> Sizes:
    counts = _total(args[0])
    return args[0][0], counts, counts


def _second_list(args: Sequence[Any], group: Any) -> Sizes:
    return _first_list(args[1:], group)


def first_tensor(args: Sequence[Any], group: Any) -> Sizes:
    return _first_list([args[:1]], group)


def _second_tensor(args: Sequence[Any], group: Any) -> Sizes:
    return _first_list([args[1:2]], group)


def _gathered(args: Sequence[Any], group: Any) -> Sizes:
    return args[1][0], _total(args[1]), _per_member(args[0]) if len(args[1]) == 1 else ()


def _scattered(args: Sequence[Any], group: Any) -> Sizes:
    return args[0][0], _per_member(args[1]), _total(args[0])


def _exchanged(args: Sequence[Any], group: Any) -> Sizes:
    return args[1][0], _each(args[1]), _each(args[0])


def _exchanged_in_splits(args: Sequence[Any], group: Any) -> Sizes:
    output, given, _, output_splits, given_splits = args[:5]

    def counts(tensor: Any, splits: Sequence[int]) -> Counts:
        if not splits:
            return (tensor.numel() // group.size(),)
        return tuple([rows * tensor.shape[1:].numel() for rows in splits])

    return given, counts(given, given_splits), counts(output, output_splits)


def _nothing(args: Sequence[Any], group: Any) -> Sizes:
    return args[0], (), ()


# Operators that a backend can pair with each other are one kind.
OPERATORS: dict[str, tuple[str, Callable[[Sequence[Any], Any], Sizes]]] = {
    "allreduce_": ("all_reduce", _first_list),
    "allreduce_coalesced_": ("all_reduce", _first_list),
    "reduce_": ("reduce", _first_list),
    "broadcast_": ("broadcast", _first_list),
    "allgather_": ("all_gather", _gathered),
    "_allgather_base_": ("all_gather", _second_tensor),
    "allgather_coalesced_": ("all_gather", _second_list),
    "allgather_into_tensor_coalesced_": ("all_gather", _second_list),
    "gather_": ("gather", _gathered),
    "scatter_": ("scatter", _scattered),
    "reduce_scatter_": ("reduce_scatter", _scattered),
    "_reduce_scatter_base_": ("reduce_scatter", first_tensor),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", _first_list),
    "alltoall_": ("all_to_all", _exchanged),
    "alltoall_base_": ("all_to_all", _exchanged_in_splits),
    "barrier": ("barrier", _nothing),
    "monitored_barrier_": ("monitored_barrier", _nothing),
    "send": ("send", _first_list),
    "recv_": ("recv", _first_list),
    "recv_any_source_": ("recv", _first_list),
}
# A device makes one call for each tensor in the list at this place. Gloo joins them into one.
COALESCED = {
    "allreduce_coalesced_": 0,
    "allgather_into_tensor_coalesced_": 1,
    "reduce_scatter_tensor_coalesced_": 0,
}
# The methods of a backend object, which bypass the dispatcher. torch_npu's `gather` uses them, for example.
BACKEND_METHODS = {name.removesuffix("_"): kind for name, (kind, _) in OPERATORS.items()} | {
    "recv_anysource": "recv",
    "batch_isend_irecv": "",
    "reduce_scatter_tensor_uneven": "reduce_scatter",
    "all_gather_into_tensor_uneven": "all_gather",
    "alltoallvc": "all_to_all",
}


def of_backend_method(name: str, args: Sequence[Any]) -> list[tuple[str, Sizes, int, int]]:
    """Return the kind, sizes, peer and tag of each call. Where overloads vary, only the kind is known."""
    kind = BACKEND_METHODS[name]
    if name == "batch_isend_irecv":
        return [(verb[1:], first_tensor([tensor], None), peer, 0) for verb, tensor, peer in zip(*args)]
    if kind in ("send", "recv"):
        return [(kind, _first_list(args, None), NOBODY if name == "recv_anysource" else args[1], args[-1])]
    if name in ("allgather", "gather") and len(args) > 1 and isinstance(args[1], list):
        return [(kind, _gathered(args, None), getattr(args[-1], "rootRank", NOBODY), 0)]
    return [(kind, (None, (), ()), NOBODY, 0)]
