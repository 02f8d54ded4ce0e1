"""Sparse tensors reduce and clip as their dense forms do, from a list or a mapping."""

import math

import oracle
import pytest
import torch
from support import REDUCTION_CASES, assert_close, each, usual_dtype

import torch_foreach as fe

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
DENSE = torch.tensor([[0.0, -3, 0, 0], [2, 0, 0, 6]])


def uncoalesced(x):
    x = x.to_sparse()
    values = torch.cat([2 * x.values(), -x.values()])
    return torch.sparse_coo_tensor(x.indices().repeat(1, 2), values, x.shape)


FORMS = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": uncoalesced,
    "rows": lambda x: x.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "bsc": lambda x: x.to_sparse_bsc((1, 2)),
}


@each("form", FORMS)
def test_reductions(form):
    for case in REDUCTION_CASES:
        x = DENSE.to(usual_dtype(case))
        for over in ({}, {"dim": 0}):
            expected = oracle.loop(case.name, *[[x]] * case.op.operands, **case.options, **over)
            assert_close(case(*[[FORMS[form](x)]] * case.op.operands, **over), expected)


@each("dtype", [torch.float32, torch.bfloat16])
@each("form", FORMS)
def test_totals(form, dtype):
    x = DENSE.to(dtype)
    xs, swapped = [FORMS[form](x), x], [x, FORMS[form](x)]
    assert fe.total_sum(xs).item() == 10
    assert fe.total_dot(xs, xs).item() == fe.total_dot(xs, swapped).item() == 98
    assert [fe.total_norm(xs, p).item() for p in (0, 1, math.inf, -math.inf)] == [6, 22, 6, 0]
    assert fe.all_finite(xs).item()
    assert fe.all_finite([FORMS[form](0 * x)]).item()
    for bad in (math.nan, -math.inf):
        assert not fe.all_finite([x, FORMS[form](x.masked_fill(x == 2, bad))]).item()


def test_values_for_one_index_may_overflow_together():
    assert not fe.all_finite([torch.sparse_coo_tensor([[1, 1]], [3e38, 3e38], (2,))]).item()


@each("wrap", [dict, torch.nn.ParameterDict])
@each("form", ["dense", "coo", "uncoalesced", "csr"])
def test_clipping_takes_mappings(form, wrap):
    convert = FORMS.get(form, torch.clone)
    param = torch.nn.Parameter(convert(DENSE))
    params = wrap({"weight": param})
    assert fe.get_total_norm(params).item() == 7
    clips = [
        (lambda: fe.clip_grad_norm_(params, 3.5), DENSE / 2),
        (lambda: fe.clip_grads_with_norm_(params, 1, torch.tensor(4.0)), DENSE / 4),
        (lambda: fe.clip_grad_value_(params, 2.5), DENSE.clamp(-2.5, 2.5)),
    ]
    for clip, expected in clips:
        param.grad = convert(DENSE)
        clip()
        assert_close([param.grad.to_dense()], [expected])
