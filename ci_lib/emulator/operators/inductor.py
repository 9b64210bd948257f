"""Inductor's kernels for a chip need Triton and CANN's compiler, so a graph on the device is a gap.

Dynamo's other backends, such as "eager" and "aot_eager", call operators and need nothing more.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ci_lib.emulator.gaps import not_emulated
from ci_lib.emulator.operators.host_views import tensors_in


def install() -> None:
    original = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(original)
    def compile_graph(wrapper: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        values = [inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if any(tensor.device.type == "npu" for tensor in tensors_in(values)):
            not_emulated("torch.compile with Inductor")
        return original(wrapper, graph, inputs, *args, **kwargs)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph
