"""The callback in Hugging Face's `Trainer`, against a plain loop."""

import copy
import importlib.util
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from averaging_support import (
    ADAMW,
    DECAY,
    SCHEDULE_FREE,
    STEPS,
    THEIR_ADAMW,
    adapted,
    batches,
    each_setup,
    expected,
    loss_of,
    network,
    overflow_in,
    score,
    snapshot,
    trainable,
    unfreeze,
)
from torch.testing import assert_close

import torch_foreach as fe

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402

from torch_foreach.callbacks.transformers import Averaging  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:foreach")


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader([{"x": x} for x in batches()], batch_size=1)

    def get_eval_dataloader(self, dataset=None):
        return torch.utils.data.DataLoader([{"x": batches()[0]}], batch_size=1)

    def compute_loss(self, model, inputs, **_):
        return loss_of(model, inputs["x"][0])

    def prediction_step(self, model, inputs, *_, **__):
        return loss_of(model, inputs["x"][0]).detach(), None, None


def trainer_for(folder, kind, *callbacks, model=None, **settings):
    model = network() if model is None else model
    usual = {
        **{"num_train_epochs": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"eval_strategy": "steps", "eval_steps": 2, "save_steps": 3},
        **{"report_to": [], "use_cpu": True, "disable_tqdm": True},
    }
    return Trainer(
        model,
        transformers.TrainingArguments(folder, **usual | settings),
        eval_dataset=[0],
        optimizers=(kind(trainable(model)), None),
        callbacks=list(callbacks),
    )


def scores(trainer):
    return {x["step"]: x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x}


def saved(folder, step):
    return load_file(folder / f"checkpoint-{step}" / "model.safetensors")


@each_setup
def test_it_evaluates_saves_and_ends_with_the_averages_and_resumes(kind, oracle, decay, tmp_path):
    averages = expected(oracle, decay)
    trainer = trainer_for(tmp_path / "run", kind, Averaging(decay))
    trainer.train()
    assert scores(trainer) == pytest.approx({n: score(averages[n]) for n in (2, 4, 6, 8)}, rel=1e-5)
    assert_close(saved(tmp_path / "run", 3), averages[3])
    assert_close(snapshot(trainer.model), averages[STEPS])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(score(averages[STEPS]), rel=1e-5)

    for step in (3, STEPS):
        moved = shutil.move(tmp_path / "run" / f"checkpoint-{step}", tmp_path / f"moved-{step}")
        resumed = trainer_for(tmp_path / "elsewhere", kind, Averaging(decay))
        resumed.train(str(moved))
        assert_close(snapshot(resumed.model), snapshot(trainer.model), rtol=0, atol=0)


def test_an_optimisers_own_ema_is_resumed_with_master_bits(tmp_path):
    def trained(checkpoint):
        model = network().bfloat16()
        ema = fe.EMA(model, DECAY)

        def kind(params):
            return fe.optim.AdamW(params, lr=0.05, master_bits=32, ema=ema)

        trainer_for(tmp_path, kind, Averaging(), model=model).train(checkpoint)
        return ema.state_dict()["averages"]

    unbroken = trained(None)
    assert_close(trained(str(tmp_path / "checkpoint-3")), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("kind, decay", [(ADAMW, DECAY), (SCHEDULE_FREE, None)])
def test_the_best_model_is_the_one_that_was_scored(kind, decay, tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 2}
    trainer = trainer_for(tmp_path, kind, Averaging(decay), **best)
    trainer.train()
    assert trainer.state.best_global_step < STEPS
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_epochs_accumulation_and_an_evaluation_at_the_start(tmp_path):
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 3, "eval_on_start": True}
    settings |= {"eval_strategy": "epoch", "save_strategy": "epoch"}
    stock = trainer_for(tmp_path / "stock", THEIR_ADAMW, **settings)
    average = torch.optim.swa_utils.AveragedModel(
        stock.model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)
    )
    average.update_parameters(stock.model)
    stock.optimizer.register_step_post_hook(lambda *_: average.update_parameters(stock.model))
    stock.train()

    def trained(checkpoint):
        trainer = trainer_for(
            tmp_path, THEIR_ADAMW, Averaging(DECAY, "live", warmup=False), **settings
        )
        trainer.train(checkpoint)
        assert_close(snapshot(trainer.model), snapshot(average.module))
        return [x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x]

    start, first, second = trained(None)
    assert trained(str(tmp_path / "checkpoint-3")) == [start, first, first, second]


def test_a_run_that_fails_in_an_evaluation_resumes_in_the_same_trainer(tmp_path):
    class Failure(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            if state.global_step == 4:
                trainer.remove_callback(self)
                raise KeyboardInterrupt

    trainer = trainer_for(tmp_path, ADAMW, Failure(), Averaging(DECAY))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train(resume_from_checkpoint=True)
    assert_close(snapshot(trainer.model), expected(THEIR_ADAMW)[STEPS])


def test_a_checkpoint_without_an_average_says_so(tmp_path):
    trainer_for(tmp_path, ADAMW, Averaging(DECAY)).train()
    trainer_for(tmp_path, ADAMW).train(str(tmp_path / "checkpoint-3"))
    model = network()
    ema = fe.EMA(model, decay=1.0)
    trainer = trainer_for(tmp_path, lambda x: fe.optim.AdamW(x, ema=ema), Averaging(), model=model)
    with pytest.warns(UserWarning, match="has no EMA"):
        trainer.train(str(tmp_path / "checkpoint-6"))
    assert_close(model[0].weight, saved(tmp_path, 6)["0.weight"])


def offloaded(kind):
    return lambda params: fe.optim.Offload(params, kind, lr=0.05)


KINDS = {
    "ours": ADAMW,
    "PyTorch's": THEIR_ADAMW,
    "offloaded": offloaded(fe.optim.AdamW),
    "PyTorch's, offloaded": offloaded(torch.optim.AdamW),
}


def size_of_state(folder, step):
    return (folder / f"checkpoint-{step}" / "optimizer.pt").stat().st_size


@pytest.mark.parametrize("name", KINDS)
def test_a_run_resumed_without_it_drops_its_state(name, tmp_path):
    def size(folder, *callbacks, checkpoint=None):
        trainer_for(tmp_path / folder, KINDS[name], *callbacks).train(checkpoint)
        return size_of_state(tmp_path / folder, 6)

    never, kept = size("never"), size("kept", Averaging(DECAY))
    dropped = size("dropped", checkpoint=str(tmp_path / "kept" / "checkpoint-3"))
    assert dropped == pytest.approx(never, abs=200) and kept > never + 4000


class Rebuilding(torch.optim.AdamW):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"param_groups": list(map(dict, state["param_groups"]))})


@pytest.mark.parametrize(
    "first, second",
    [(ADAMW, THEIR_ADAMW), (THEIR_ADAMW, ADAMW), [lambda x: Rebuilding(x, lr=0.05)] * 2],
)
def test_its_state_goes_through_other_optimisers_loaders(first, second, tmp_path):
    trainer_for(tmp_path, first, Averaging(DECAY)).train()
    trainer = trainer_for(tmp_path, second, Averaging(DECAY))
    trainer.train(str(tmp_path / "checkpoint-3"))
    assert_close(snapshot(trainer.model), expected(THEIR_ADAMW)[STEPS])


class Asking(transformers.TrainerCallback):
    """For an evaluation and a checkpoint after step 5."""

    def __init__(self, event="on_step_end", copies=False):
        def ask(args, state, control, **_):
            control = copy.deepcopy(control) if copies else control
            if state.global_step == 5 and 5 not in {x["step"] for x in state.log_history[:-1]}:
                control.should_save = control.should_evaluate = True
            return control

        setattr(self, event, ask)


@pytest.mark.parametrize("kind, decay", [(THEIR_ADAMW, DECAY), (SCHEDULE_FREE, None)])
@pytest.mark.parametrize("how", [{}, {"copies": True}, {"event": "on_log"}], ids=str)
def test_a_later_callback_gets_the_averages_evaluated_and_saved(how, kind, decay, tmp_path):
    trainer = trainer_for(tmp_path, kind, Averaging(decay), Asking(**how), logging_steps=1)
    trainer.train()
    averages = expected(kind, decay)
    assert scores(trainer)[5] == pytest.approx(score(averages[5]), rel=1e-5)
    assert_close(saved(tmp_path, 5), averages[5])
    assert_close(snapshot(trainer.model), averages[STEPS])
    assert type(trainer.control) is transformers.TrainerControl


def test_a_request_that_it_cannot_see_is_an_error_and_the_checkpoint_resumes(tmp_path):
    class Replacing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            return transformers.TrainerControl(should_save=state.global_step == 5)

    with pytest.raises(RuntimeError, match="step 5 was evaluated or saved with its training"):
        trainer_for(tmp_path, ADAMW, Averaging(DECAY), Replacing()).train()
    resumed = trainer_for(tmp_path, ADAMW, Averaging(DECAY))
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert_close(snapshot(resumed.model), expected(THEIR_ADAMW)[STEPS])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end"])
def test_a_callback_that_evaluates_by_itself_scores_the_averages(event, order, tmp_path):
    def evaluate(args, state, control, **_):
        if state.global_step == 5:
            trainer.evaluate()

    setattr(other := transformers.TrainerCallback(), event, evaluate)
    trainer = trainer_for(tmp_path, ADAMW, *[Averaging(DECAY), other][::order])
    trainer.train()
    averages = expected(THEIR_ADAMW)
    assert scores(trainer)[5] == pytest.approx(score(averages[5]), rel=1e-5)
    assert_close(snapshot(trainer.model), averages[STEPS])


def test_an_earlier_callback_finds_the_averages_when_training_ends(tmp_path):
    class Uploading(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            self.weights = snapshot(model)

    quiet = {"eval_strategy": "no", "save_strategy": "no"}
    trainer_for(tmp_path, ADAMW, other := Uploading(), Averaging(DECAY), **quiet).train()
    assert_close(other.weights, expected(THEIR_ADAMW)[STEPS])


def test_a_short_fine_tune_keeps_most_of_its_gain(tmp_path):
    def losses(*callbacks):
        torch.manual_seed(0)
        sizes = {"vocab_size": 100, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(20, (8, 8))
        start = model.eval()(tokens, labels=tokens).loss.item()
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=50, learning_rate=1e-2, save_strategy="no", use_cpu=True
        )
        data = [{"input_ids": x, "labels": x} for x in tokens]
        transformers.Trainer(model, settings, train_dataset=data, callbacks=[*callbacks]).train()
        return start, model.eval()(tokens, labels=tokens).loss.item()

    (start, plain), (_, averaged) = losses(), losses(Averaging(0.999))
    assert start - averaged > 0.9 * (start - plain) > 1


@pytest.mark.parametrize("kind", [ADAMW, THEIR_ADAMW])
def test_a_parameter_that_is_trained_for_a_while_is_averaged_and_resumed(kind, tmp_path):
    class Unfreezing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            unfreeze(model, state.global_step + 1)

    def trained(checkpoint):
        model, callbacks = unfreeze(network(), 0), (Averaging(DECAY), Unfreezing())
        trainer = trainer_for(tmp_path, lambda _: kind(model.parameters()), *callbacks, model=model)
        trainer.train(checkpoint)
        return snapshot(model)

    unbroken = trained(None)
    assert_close(unbroken, expected(THEIR_ADAMW, before_step=unfreeze)[STEPS])
    assert_close(trained(str(tmp_path / "checkpoint-6")), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [ADAMW, THEIR_ADAMW])
def test_a_step_that_the_scaler_skips_is_no_update(kind, tmp_path):
    trainer = trainer_for(tmp_path, kind, Averaging(DECAY))
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    overflow_in(trainer.model, 3)
    trainer.train()
    assert_close(snapshot(trainer.model), expected(THEIR_ADAMW, skipped=3)[STEPS])


@pytest.mark.parametrize("how", ["average", "copy", "the optimiser's own"])
def test_under_an_adapter_the_state_is_small_and_resumes_without_the_frozen_model(how, tmp_path):
    def trained(checkpoint):
        model, is_own = adapted(), how == "the optimiser's own"
        callback = Averaging() if is_own else Averaging(DECAY, how)
        trainer = trainer_for(tmp_path, ADAMW, callback, model=model)
        trainer.optimizer.ema = fe.EMA(model, DECAY, warmup=True) if is_own else None
        # As with peft, a checkpoint's model is the adapter alone.
        adapter = {name for name, x in model.named_parameters() if x.requires_grad}
        trainer.save_model = lambda folder, **_: trainer._save(
            folder, {name: x for name, x in model.state_dict().items() if name in adapter}
        )
        trainer._issue_warnings_after_load = lambda _: None
        trainer.train(checkpoint)
        return snapshot(model)

    unbroken = trained(None)
    assert (
        size_of_state(tmp_path, 3) < 20_000
    )  # the size of the least of the frozen model's tensors
    assert_close(trained(str(tmp_path / "checkpoint-3")), unbroken, rtol=0, atol=0)


LAUNCHED = """
import sys, deepspeed, torch, transformers
from torch_foreach.callbacks.transformers import Averaging

deepspeed.ops.__compatible_ops__.clear()  # so that it compiles nothing
settings = transformers.TrainingArguments(sys.argv[1], max_steps=1, optim="adamw_torch")
model, data = torch.nn.Linear(2, 2), [{"input": torch.ones(2)}] * 8
transformers.Trainer(model, settings, train_dataset=data, callbacks=[Averaging(0.9)]).train()
"""


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_deepspeed_from_the_launcher_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    place |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launched = os.environ | place | {"ACCELERATE_USE_DEEPSPEED": "true", "DS_ACCELERATOR": "cpu"}
    command = [sys.executable, "-c", LAUNCHED, tmp_path]
    done = subprocess.run(command, env=launched, capture_output=True, text=True, timeout=300)
    assert "NotImplementedError: foreach.Averaging: DeepSpeed and FSDP" in done.stderr


def test_fsdp_from_the_launcher_is_refused(tmp_path, monkeypatch):
    """Accelerate makes this plugin from the environment, but only for GPUs."""
    trainer = trainer_for(tmp_path, ADAMW, Averaging(DECAY))
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", object(), raising=False)
    with pytest.raises(NotImplementedError, match="DeepSpeed and FSDP"):
        trainer.train()


def test_what_cannot_work_is_refused_before_any_step(tmp_path):
    with pytest.raises(ValueError, match="decay must be between"):
        Averaging(2.0)
    with pytest.raises(ValueError, match="needs a decay"):
        Averaging(buffers="live")
    with pytest.raises(ValueError, match="nothing to average"):
        trainer_for(tmp_path, ADAMW, Averaging()).train()
    with pytest.raises(ValueError, match="pass warmup=True to the optimiser's own"):
        trainer_for(tmp_path, SCHEDULE_FREE, Averaging(warmup=True)).train()
    trainer = trainer_for(tmp_path, ADAMW, Averaging(DECAY))
    trainer.optimizer.ema = fe.EMA(trainer.model)
    with pytest.raises(ValueError, match="but not both"):
        trainer.train()
    assert_close(snapshot(trainer.model), snapshot(network()))
    trainer.args.deepspeed = "settings.json"
    with pytest.raises(NotImplementedError, match="DeepSpeed and FSDP"):
        Averaging(DECAY).on_train_begin(trainer.args, trainer.state, trainer.control)


def test_importing_the_package_imports_no_trainer():
    code = (
        "import sys, torch_foreach.callbacks; print({'transformers', 'lightning'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
