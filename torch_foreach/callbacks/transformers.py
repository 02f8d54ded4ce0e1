"""A callback for Hugging Face's `Trainer`; see docs/recipes.md."""

import warnings
from typing import Any

from transformers import TrainerCallback

from ._averages import LABEL, Averages

__all__ = ["Averaging"]

# A callback is not told which checkpoint is resumed. So its state travels in the optimiser's first
# group, where any optimiser's loader keeps it, and it is written, moved and deleted with the rest.
_KEY = "foreach_averaging"


class Averaging(Averages, TrainerCallback):
    """Has `Trainer` evaluate and save the averaged weights, and resume with nothing lost.

    With a `decay` it keeps an `fe.EMA`, made with these arguments and found in `ema`. Without one
    it takes the optimiser's `ema`, if there is any. It also switches a schedule-free optimiser's
    mode. When training ends, the model has the averages. List it after the other callbacks.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.deepspeed or args.fsdp:
            raise NotImplementedError(f"{LABEL} DeepSpeed and FSDP save state in their own ways")
        self._finish(keeps_model=True)  # a run that an exception has ended
        optimizer = parts["optimizer"].optimizer  # inside Accelerate's wrapper
        step, saved = optimizer.param_groups[0].pop(_KEY, (None, None))
        if is_resumed := state.global_step > 0:
            self._carried = saved if step == state.global_step else None
        run = self._start(parts["model"], [optimizer], is_resumed)

        def add_state(_: Any, state_dict: dict[str, Any]) -> None:
            state_dict["param_groups"][0][_KEY] = state.global_step, self._state()

        run.enter_context(optimizer.register_state_dict_post_hook(add_state))
        if args.eval_on_start:
            self._apply()

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._applied is not None:  # Trainer itself calls train() before each batch
            self._withdraw()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._after_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._apply()

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run is not None and self._applied is None:
            warnings.warn(
                f"{LABEL} step {state.global_step} was evaluated or saved without it; list it "
                "after any callback that sets should_evaluate or should_save",
                stacklevel=2,
            )

    on_epoch_begin, on_epoch_end, on_save = on_step_begin, on_step_end, on_evaluate

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        has_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._finish(keeps_model=has_best)
