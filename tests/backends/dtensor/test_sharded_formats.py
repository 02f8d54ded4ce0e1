"""Storage formats on sharded parameters, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from format_support import FORMATS, distance, make, parameters, train
from ranks import collectives, full, grid, line, on_every_rank, on_shards, spread
from support import assert_same, each
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import torch_foreach as fe

# Over four ranks: uneven shards, empty ones, and a small tensor.
SHAPES = [(66, 64), (2, 4096), (7,)]
PLACEMENTS = {
    "rows": (Shard(0), Shard(0)),
    "hybrid": (Replicate(), Shard(0)),
    "rows and columns": (Shard(0), Shard(-1)),
}


def like(grad, param):
    return spread(grad, param.device_mesh, *param.placements)


@each("form", FORMATS)
@each("placing", PLACEMENTS)
@on_every_rank
def test_shards_get_the_bits_of_one_process(form, placing):
    dtype, common = FORMATS[form]
    common = common | {"rounding": "nearest"}  # the noise depends on the sharding
    params = [
        nn.Parameter(spread(x, grid(), *PLACEMENTS[placing])) for x in parameters(dtype, SHAPES)
    ]
    ours, alone = (make("Adagrad", xs, **common) for xs in (params, parameters(dtype, SHAPES)))
    with on_shards():
        found = train(ours, range(3), put=like)
    assert_same(full(found), train(alone, range(3)))
    for plain in (False, True):
        states = [x.state_dict(plain=plain)["state"][0].values() for x in (ours, alone)]
        assert_same(full(states[0]), list(states[1]))


@on_every_rank
def test_a_rule_with_norms_clipping_and_stochastic_rounding():
    start = parameters(torch.bfloat16, SHAPES)
    params = [nn.Parameter(spread(x, line(), Shard(0))) for x in start]
    common = FORMATS["master 24, 8-bit"][1] | {"rounding": "stochastic"}
    found = train(fe.optim.LAMB(params, lr=0.1, max_grad_norm=1.0, **common), range(3), put=like)
    alone = fe.optim.LAMB(parameters(torch.float32, SHAPES), lr=0.1, max_grad_norm=1.0)
    for a, e, x in zip(full(found), train(alone, range(3)), start, strict=True):
        assert distance(a, e, x.detach()) < 0.01


@on_every_rank
def test_rows_that_are_not_whole_blocks_keep_floats():
    params = [nn.Parameter(spread(x, line(), Shard(0))) for x in parameters(None, [(96, 50)])]
    with pytest.warns(UserWarning, match=r"shape \(96, 50\), keep float32"):
        optimizer = fe.optim.AdamW(params, state_dtype="8bit")
    train(optimizer, range(2), put=like)
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.float32


@each("shrinks", [True, False])
def test_a_checkpoint_resumes_on_another_number_of_ranks(ranks, tmp_path, shrinks):
    resume(ranks, folder=tmp_path, shrinks=shrinks)


@on_every_rank
def resume(folder, shrinks):
    def job(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 70), nn.Linear(96, 43)).bfloat16()
        model = model if mesh is None else fully_shard(model, mesh=mesh)
        options = {"master_bits": 24, "state_dtype": "8bit", "rounding": "nearest"}
        return model, fe.optim.AdamW(model.parameters(), **options)

    def state_of(*pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    meshes = [line(), grid()["inner"]][:: 1 if shrinks else -1]
    model, optimizer = job(meshes[0])
    train(optimizer, range(2), put=like)
    state = state_of(model, optimizer)
    assert state["optimizer"]["state"]["0.weight"]["exp_avg"].dtype == torch.uint8
    if dist.get_rank() < meshes[0].size():
        dcp.save(state, checkpoint_id=folder, process_group=meshes[0].get_group())
    dist.barrier()
    expected = train(job(None)[1], range(4))
    for mesh in (meshes[1], None):
        model, optimizer = job(mesh)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        found = train(optimizer, [2, 3], put=like) if mesh else train(optimizer, [2, 3])
        assert_same(full(found), expected)


@on_every_rank
def test_sharded_float_state_loads_into_8_bits():
    params = [nn.Parameter(spread(x, line(), Shard(0))) for x in parameters(torch.float32, SHAPES)]
    first, second = fe.optim.AdamW(params), fe.optim.AdamW(params, state_dtype="8bit")
    train(first, range(2), put=like)
    second.load_state_dict(first.state_dict())
    assert second.state[params[0]]["exp_avg"].dtype == torch.uint8
    found, expected = full(x.state_dict(plain=True)["state"][0]["exp_avg"] for x in (second, first))
    assert distance(found, expected) < 0.01


@each("name", ["Muon", "Adafactor", "Prodigy", "StableAdamW"])
@on_every_rank
def test_rules_with_rows_stages_and_totals_follow_one_process(name):
    start = parameters(torch.float64, [(6, 5), (3, 9), (7,)])
    params = [nn.Parameter(spread(x, line(), Shard(0))) for x in start]
    ours, alone = (make(name, xs, max_grad_norm=1.0) for xs in (params, start))
    train(ours, range(4), put=like), train(alone, range(4))
    torch.testing.assert_close(full(params), start, rtol=1e-10, atol=1e-13)


@on_every_rank
def test_totals_over_sharded_tensors_take_one_collective():
    def shares(x):
        return x / fe.list_sum(x.abs()) + fe.list_max(x)

    xs = [x.detach() for x in parameters(torch.float64, [(6, 5), (3, 9), (2,)])]
    sharded = [spread(x, line(), Shard(0)) for x in xs]
    with collectives(1):
        found = fe.fuse(shares)(sharded)
    total, top = sum(x.abs().sum() for x in xs), max(x.max() for x in xs)
    torch.testing.assert_close(full(found), [x / total + top for x in xs])
