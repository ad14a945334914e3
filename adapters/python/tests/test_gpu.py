"""Streams, graphs and memory. The other files' tests run on the GPU too."""

import os
import subprocess
import sys

import opforge
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.gpu


def test_a_call_is_ordered_on_the_current_stream(ops):
    x = torch.zeros(1 << 20, device="cuda", requires_grad=True)
    torch.autograd.grad(ops.copy(x), x, x.detach())
    torch.cuda.synchronize()
    for value, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()], 1):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            x.data.fill_(value)
            y = ops.copy(x)
            torch.cuda._sleep(100_000_000)
            (gradient,) = torch.autograd.grad(y, x, 2 * y.detach())
            assert (y.unique().tolist(), gradient.unique().tolist()) == ([value], [2 * value])


@pytest.mark.parametrize("warm", [True, False])
def test_a_step_is_captured_in_a_graph(warm):
    def step(embedding):
        rows = embedding(table, ids)
        return rows.detach(), *torch.autograd.grad(rows.square().sum(), table)

    table = torch.randn(50 + warm, 8, dtype=torch.float64, device="cuda", requires_grad=True)
    ids, graph = torch.randint(50, (5000,), device="cuda"), torch.cuda.CUDAGraph()
    if warm:
        step(opforge.ops.embedding)
    with torch.cuda.graph(graph):
        results = step(opforge.ops.embedding)
    for _ in range(2):
        ids.random_(50)
        table.data.normal_()
        graph.replay()
        assert_close(results, step(lambda table, ids: F.embedding(ids, table)))
    ids[0] = 99
    graph.replay()
    with pytest.raises(opforge.Fault):
        opforge.check_faults()


def test_results_and_scratch_are_pytorchs(ops):
    x, places = torch.randn(1000, device="cuda"), torch.randint(1000, (1 << 20,), device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    y = getattr(ops, "pass")(x, places, places)
    assert torch.cuda.memory_allocated() - before == 4096
    # Its sort needs room for every entry.
    assert torch.cuda.max_memory_allocated() - before > places.numel()
    assert_close(y, x * places.bincount(minlength=1000), rtol=1e-3, atol=1e-3)


def test_a_fault_on_any_stream_is_found():
    with torch.cuda.stream(torch.cuda.Stream()):
        table, ids = torch.ones(3, 2, device="cuda"), torch.tensor([7], device="cuda")
        torch.cuda._sleep(100_000_000)
        opforge.ops.embedding(table, ids)
    with pytest.raises(opforge.Fault, match="embedding"):
        opforge.check_faults()


def test_devices_do_not_mix(ops):
    with pytest.raises(ValueError, match="gate: `gain` is on cpu, but `x` is on cuda:0"):
        ops.gate(torch.ones(3, device="cuda"), torch.ones(3))


def test_reduce_overhead(ops):
    def model(x, gain):
        return ops.gate(x.cos(), gain).sum(0) + opforge.ops.softmax(gain, 0)

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        args = torch.randn(64, 8, device="cuda", requires_grad=True), torch.randn(8, device="cuda", requires_grad=True)
        got, wanted = ([y := f(*args), *torch.autograd.grad(y.square().sum(), args)] for f in (compiled, model))
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        del got, y
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_first_call_in_a_capture_compiles_with_pytorchs_nvrtc():
    script = """
import opforge, torch
x, graph = torch.full((4,), -2.0, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = opforge.ops.leaky_relu(x, 0.5)
graph.replay()
print(y.tolist())
print(open("/proc/self/maps").read())
"""
    kept = {name: value for name, value in os.environ.items() if name in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    ran = subprocess.run([sys.executable, "-c", script], env={**kept, "OPFORGE_CACHE_MB": "0"}, text=True,
                         stdout=subprocess.PIPE, check=True)
    assert ran.stdout.startswith("[-1.0, -1.0, -1.0, -1.0]")
    libraries = {line.split()[-1] for line in ran.stdout.splitlines() if "libnvrtc.so" in line}
    assert len(libraries) == 1 and libraries.pop().startswith(os.path.realpath(sys.prefix))
