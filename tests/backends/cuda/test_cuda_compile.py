"""Compiles the generated kernels for an H100 and an MI300, with no GPU, and reads the PTX."""

import re

import pytest
import torch
from format_support import FORMATS
from support import OPTIMIZERS, each, one_in

import torch_foreach as fe
from torch_foreach._backends.cuda.expressions import ELEMENTWISE, REDUCTIONS
from torch_foreach._core.call import Call
from torch_foreach._core.graph import Builder
from torch_foreach._core.table import BOOLS, FLOATS, INTEGERS, OPS

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402

from torch_foreach._backends.cuda import launch, source  # noqa: E402

SIGNATURE = {"table": "*i64", "stride": "i32", "partials": "*fp64"}


def ptx_of(written, warps=None):
    """It must compile for AMD too, with only the options that a launch there would accept."""
    kernel, warps = ASTSource(launch.load(written.text), SIGNATURE), warps or written.warps
    amd, options = GPUTarget("hip", "gfx942", 64), launch.options(is_amd=True)
    assert options.keys() <= vars(make_backend(amd).parse_options(options)).keys()
    assert triton.compile(kernel, amd, {"num_warps": min(warps, 16), **options}).asm["hsaco"]
    options = {"num_warps": warps, **launch.options(is_amd=False)}
    compiled = triton.compile(kernel, GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


def pass_of(name, dtypes, parameter):
    """One pass that applies the op to lists of each dtype."""
    op, builder, lists, results = OPS[name], Builder(name), [], []
    for dtype in dtypes:
        inputs = []
        for field in op.fields[: op.operands]:
            own = {"condition": torch.bool, "like": torch.float16}.get(field.name, dtype)
            is_key = field.name == "key"
            inputs.append(builder.number(7) if is_key else builder.add("list", literal="x"))
            lists += [] if is_key else [[torch.ones(1, dtype=own)]]
        parameters = [builder.number(parameter)] * (op.inputs - op.operands)
        results.append(builder.add(name, *inputs, *parameters))
    (sweep,) = Call.of(builder.finish(results).text, lists).program().passes
    return sweep


def source_of(name, dtypes, parameter=1, folds=()):
    return source.write(pass_of(name, dtypes, parameter), folds * len(dtypes))


@one_in(5, "name", ELEMENTWISE)
def test_every_op_compiles(name):
    domain, line = OPS[name].domain, ELEMENTWISE[name]
    dtypes = [torch.float32, torch.float64] if domain & FLOATS else []
    if isinstance(line, str) or line[1]:
        dtypes += [torch.int64, torch.uint8] if domain & INTEGERS else []
        dtypes += [torch.bool] if domain & BOOLS and OPS[name].family == "Bitwise" else []
    # More threads leave less code for each, which compiles much sooner.
    ptx = ptx_of(source_of(name, dtypes), warps=32)
    assert ".target sm_90" in ptx


@each("key", REDUCTIONS)
def test_every_reduction_compiles(key):
    name, parameter = key
    ptx = ptx_of(source_of(name, [torch.bfloat16], parameter or 0, (key,)))
    assert "atom." not in ptx  # atomics would make the order of a sum vary


@each("key", REDUCTIONS)
def test_every_reduction_over_dimensions_compiles(key):
    name, parameter = key
    sweep = pass_of(name, [torch.bfloat16], parameter or 0)
    assert "atom." not in ptx_of(source.write_groups(sweep, key, torch.bfloat16))


def wide_accesses(ptx):
    return [len(re.findall(rf"\b{op}\.global\.(?:v4\.b32|v2\.b64)", ptx)) for op in ("ld", "st")]


@each("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_whole_aligned_blocks_move_16_bytes_at_a_time(dtype):
    written = source_of("mul", [dtype])
    per_thread = source.BLOCK * dtype.itemsize // (32 * written.warps * 16)
    assert per_thread >= 1
    assert wide_accesses(ptx_of(written)) == [2 * per_thread, per_thread]


@each("name", ["div", "sqrt", "rsqrt", "floor", "addcdiv"])
def test_ieee_operations_are_not_approximated(name):
    assert not re.search(r"\.approx|div\.full|\.ftz", ptx_of(source_of(name, [torch.float32])))


@pytest.mark.parametrize("device", ["chain"], indirect=True)
@one_in(4, "name", OPTIMIZERS)
def test_every_optimiser_compiles(name, device, monkeypatch):
    from torch_foreach._backends.cuda import chain

    passes, run = [], chain.run
    monkeypatch.setattr(
        chain, "run", lambda sweep, *rest: passes.append(sweep) or run(sweep, *rest)
    )
    param, grad = device.put([torch.ones(4, dtype=torch.bfloat16)] * 2)
    param.grad = grad
    optimizer = getattr(fe.optim, name)([param], lr=0.1, max_grad_norm=1.0, rounding="stochastic")
    optimizer.step()
    assert len(passes) >= 2
    for sweep in passes:
        written = source.write(sweep, (("norm", 2),) * len(sweep.reductions))
        assert wide_accesses(ptx_of(written)) == [len(written.reads), len(sweep.sinks)]


@pytest.mark.parametrize("device", ["chain"], indirect=True)
@one_in(2, "form", FORMATS)
def test_every_format_compiles(form, device, monkeypatch):
    from torch_foreach._backends.cuda import chain

    passes, run = [], chain.run
    monkeypatch.setattr(chain, "run", lambda *given: passes.append(given[0]) or run(*given))
    dtype, common = FORMATS[form]
    param, param.grad = device.put([torch.ones(4096, dtype=dtype)] * 2)
    fe.optim.AdamW([param], **common).step()
    assert ".target sm_90" in ptx_of(source.write(passes[-1], ()))
