"""A callback for Hugging Face's `Trainer`; see docs/recipes.md."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from transformers import TrainerCallback

from ..optim import FusedOptimizer, Offload, _parcel
from ._averages import LABEL, Averages

__all__ = ["Averaging"]

_KNOWN_LOADERS = [kind.load_state_dict for kind in (Optimizer, FusedOptimizer, Offload)]
_REQUESTS = ("should_evaluate", "should_save", "should_training_stop")


class Averaging(Averages, TrainerCallback):
    """Has `Trainer` evaluate and save the averaged weights, and resume with nothing lost.

    With a `decay` it keeps an `fe.EMA`, made with these arguments and found in `ema`. By default
    that warms up, and leaves frozen parameters out. Without a `decay` it takes the optimiser's
    `ema`, if there is any. It also switches a schedule-free optimiser's mode. When training ends,
    the model has the averages.
    """

    _is_between_steps = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.deepspeed or args.fsdp or _is_launched_sharded(parts["optimizer"]):
            raise NotImplementedError(f"{LABEL} DeepSpeed and FSDP save state in their own ways")
        self._finish(keeps_model=True)  # a run that an exception has ended
        wrapper = parts["optimizer"]  # Accelerate's
        optimizer = wrapper.optimizer
        step, saved = _parcel.take(optimizer.param_groups[0]) or (None, None)
        if is_resumed := state.global_step > 0:
            self._carried = saved if step == state.global_step else None
        run = self._start(parts["model"], [optimizer], is_resumed)

        def add_state(_: Any, state_dict: dict[str, Any]) -> None:
            as_item = type(optimizer).load_state_dict not in _KNOWN_LOADERS
            _parcel.send(state_dict, (state.global_step, self._state()), as_item)

        run.enter_context(optimizer.register_state_dict_post_hook(add_state))
        # Trainer calls these before it evaluates, whoever has asked, and before each batch.
        wrapper.eval, wrapper.train = self._apply, self._withdraw
        self._watching = _watching(_plain_class(control), self._apply)
        for owner, name in ((wrapper, "eval"), (wrapper, "train"), (self, "_watching")):
            run.callback(delattr, owner, name)
        self._is_between_steps = True
        if args.eval_on_start:
            self._apply()

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        control.__class__ = _plain_class(control)
        self._is_between_steps = False
        if self._applied is not None:
            self._withdraw()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._before_step(parts["optimizer"].scaler)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._after_step(parts["optimizer"].scaler)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._is_between_steps = True
        control.__class__ = self._watching

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run is not None and self._applied is None:
            raise RuntimeError(
                f"{LABEL} step {state.global_step} was evaluated or saved with its training "
                "weights; a callback must set should_evaluate or should_save on the control that "
                "it is given"
            )
        if not self._is_between_steps:  # a callback has run the evaluation itself
            self._withdraw()

    on_epoch_begin, on_epoch_end = on_step_begin, on_step_end
    on_predict = on_save = on_evaluate

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        control.__class__ = _plain_class(control)
        has_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._finish(keeps_model=has_best)


def _is_launched_sharded(wrapper: Any) -> bool:
    """`accelerate launch` turns these on through the environment, and not in the arguments."""
    if not isinstance(getattr(wrapper, "optimizer", None), Optimizer):  # such as ZeRO's
        return True
    plugins = "deepspeed_plugin", "fsdp_plugin"
    return any(getattr(wrapper.accelerator_state, name, None) is not None for name in plugins)


def _watching(plain: type, on_request: Callable[[], None]) -> type:
    """A kind of `TrainerControl` that tells when a request is read from it. A callback after ours
    may make one, and no event comes just before Trainer acts on it."""

    def read(control: Any, name: str) -> Any:
        value = object.__getattribute__(control, name)
        if name in _REQUESTS and value:
            on_request()
        return value

    # Trainer saves a control's state under the name of its class.
    return type(plain.__name__, (plain,), {"__getattribute__": read, "_plain": plain})


def _plain_class(control: Any) -> type:
    return getattr(control, "_plain", type(control))
