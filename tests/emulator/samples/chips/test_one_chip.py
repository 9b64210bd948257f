"""What a single process sees of its chips.."""

import itertools
import os
import subprocess
import sys
import time

import pytest
import torch
import torch_npu

GIB = 1 << 30
DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES += (torch.float16, torch.bfloat16, torch.float32, torch.complex64)


def test_there_are_eight_chips():
    properties = torch.npu.get_device_properties(7)
    assert (torch.npu.device_count(), properties.name) == (8, "Ascend910_9391")
    assert 60 * GIB < properties.total_memory < 64 * GIB
    assert torch.ones(2, device="npu:7").to("npu:0").sum().item() == 2
    cards = subprocess.check_output(["npu-smi", "info", "-l"], text=True)
    assert int(cards.splitlines()[0].partition(":")[2]) == 4  # an A3's card has two chips


def test_the_allocator_counts_and_has_a_limit():
    torch.npu.empty_cache()
    before, (free, total) = torch.npu.memory_allocated(), torch.npu.mem_get_info()
    large = torch.empty(40 * GIB, dtype=torch.uint8, device="npu")
    assert 0 <= torch.npu.memory_allocated() - before - 40 * GIB < 4 << 20
    assert 0 <= free - torch.npu.mem_get_info()[0] - 40 * GIB < 4 << 20
    with pytest.raises(
        torch.OutOfMemoryError, match=rf"allocate 40.00 GiB .* {total / GIB:.2f} GiB total capacity"
    ):
        torch.empty_like(large)
    del large
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info()[0] == free


def test_events_measure_time():
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    began = time.monotonic()
    start.record()
    time.sleep(0.05)
    end.record()
    end.synchronize()
    assert 50 <= start.elapsed_time(end) <= 1000 * (time.monotonic() - began)
    assert end.query()
    assert torch.npu.current_stream().query()


def test_pinned_memory():
    pinned = torch.arange(5000.0).pin_memory()
    assert pinned.is_pinned()
    assert not torch.ones(1).is_pinned()
    back = pinned.to("npu", non_blocking=True).to("cpu", non_blocking=True)
    torch.npu.synchronize()
    assert back.equal(pinned)


def test_casts_and_strided_copies_agree_with_the_cpu():
    values = (torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0)) * 30).abs()
    views = (
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3],
        lambda x: x[:, :1].expand(4, 3, 6),
    )
    for source, target, view in itertools.product(DTYPES, DTYPES, views):
        given = values.to(source)
        out = torch.empty(view(given).shape, dtype=target, device="npu").copy_(view(given.npu()))
        assert out.cpu().equal(view(given).to(target)), (source, target)
    wide = torch.arange(70.0 * 130).view(70, 130)
    assert wide.npu().t().contiguous().cpu().equal(wide.t())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_round_as_on_the_cpu(dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    wide = every.float()
    near = torch.cat([(wide[1:] / 2 + wide[:-1] / 2).nextafter(torch.tensor(to)) for to in (-1e38, 1e38)])
    for given, to in ((every, torch.float32), (torch.cat([wide[1:] / 2 + wide[:-1] / 2, near]), dtype)):
        torch.testing.assert_close(given.npu().to(to).cpu(), given.to(to), rtol=0, atol=0, equal_nan=True)


def test_a_program_with_settings_of_its_own():
    program = """if True:
        import torch
        from torch_npu.contrib import transfer_to_npu
        values = torch.arange(1 << 22, device="cuda") % 3
        assert values.device.type == "npu" and (values.float() * 2).cpu().sum() == 2 * ((1 << 22) - 1)
        assert all(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
        del values
        torch.npu.empty_cache()
    """
    settings = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "TASK_QUEUE_ENABLE": "2"}
    subprocess.run(
        [sys.executable, "-c", program], env={**os.environ, **settings, "CPU_AFFINITY_CONF": "1"}, check=True
    )


def test_markers_and_the_cpus_profiler_need_nothing():
    torch.npu.mstx.mark("a step")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(1, device="npu").neg()
    assert "aten::neg" in {event.name for event in profile.events()}


def test_a_function_that_cann_has():
    """skipped | not emulated: aclmdlRICaptureBegin"""
    with pytest.raises(RuntimeError, match="not emulated"), torch.npu.stream(torch.npu.Stream()):
        torch_npu.npu.NPUGraph().capture_begin()
