"""A step on a sparse gradient's rows means the plain step."""

import pytest
import torch
from support import assert_close, assert_same, each

import torch_foreach as fe


def rows(indices, like, value=1.0):
    values = torch.full((len(indices), like.shape[1]), value, dtype=like.dtype)
    return torch.sparse_coo_tensor([indices], values, like.shape, check_invariants=True)


@each("options", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}])
@each("dtype", [torch.bfloat16, torch.float16])
def test_repeated_rows_are_summed_in_float32(dtype, options):
    param = torch.zeros(3, 2, dtype=dtype)
    param.grad = rows([1] * 4096, param)
    fe.optim.SGD([param], lr=1.0, **options).step()
    assert param.tolist() == [[0, 0], [-4096, -4096], [0, 0]]


@each("is_small_one_sparse", [False, True])
def test_a_scaled_float16_gradient_does_not_underflow_beside_a_sparse_one(is_small_one_sparse):
    small, table = torch.zeros(2, 2, dtype=torch.float16), torch.zeros(3, 2)
    scaler, scale = torch.amp.GradScaler("cpu"), 2.0**16
    scaler.scale(torch.ones(()))
    small.grad, table.grad = rows([0, 1], small, 1e-8 * scale), rows([1, 1], table, scale)
    small.grad = small.grad if is_small_one_sparse else small.grad.to_dense()
    scaler.step(fe.optim.SGD([{"params": [small], "lr": 1e8}, {"params": [table]}], lr=1.0))
    assert small.flatten().tolist() == pytest.approx([-1] * 4, abs=2e-3)
    assert table[1].tolist() == [-2, -2]
    assert_same([table.grad.to_dense()], [-table + 0])


@each("layouts", ["sparse sparse", "sparse dense", "dense sparse"])
@each("name", ["SGD", "Adagrad", "SparseAdam"])
def test_two_parameters_on_one_memory_both_move_it(name, layouts):
    def stepped(kind, layouts):
        memory = torch.ones(4, 3)
        params = [torch.nn.Parameter(memory), torch.nn.Parameter(memory[1:])]
        optimizer = kind(params, lr=0.1)
        for _ in range(3):
            for param, index, layout in zip(params, (2, 1), layouts.split(), strict=True):
                grad = rows([index], param, index)
                param.grad = grad if layout == "sparse" else grad.to_dense()
            optimizer.step()
        return memory

    reference = torch.optim.Adam if name == "SparseAdam" else getattr(torch.optim, name)
    assert_close(stepped(getattr(fe.optim, name), layouts), stepped(reference, "dense dense"))


@each("name", ["SGD", "Adagrad", "SparseAdam"])
def test_an_ema_averages_the_master_weight(name):
    model = torch.nn.ParameterList([torch.ones(4, 3, dtype=torch.bfloat16) for _ in range(2)])
    ema = fe.EMA(model, 0.5)
    optimizer = getattr(fe.optim, name)(model.parameters(), lr=1e-4, master_bits=32, ema=ema)
    expected = [x.detach().double() for x in model]
    for step in range(4):
        model[0].grad = rows([step], model[0])
        model[1].grad = None if step else torch.ones_like(model[1])
        optimizer.step()
        for average, param in zip(expected, model, strict=True):
            average.lerp_(optimizer.master_weight(param).double(), 0.5)
    found = [x.double() for x in ema.state_dict()["averages"].values()]
    assert_close(found, expected, rtol=0, atol=2e-7)
    assert all(x.min() < 1 - 1e-5 for x in found)
