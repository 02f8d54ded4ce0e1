"""Stable-Baselines3's PPO and SAC, as they come and with a faster update. Needs stable-baselines3.

The update is zero_grad, clipping, every optimiser's step, and the target network's average. The
runs share PyTorch's generator, so they part ways; each still does the same amount of work.
"""

import argparse
import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from comparison import Run, race
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.sac import sac as sac_module
from torch import Tensor

import torch_foreach as fe

TURNS = {"PPO": (512, 6), "SAC": (110, 5)}  # the moves in one, and how many


def ppo(**settings: Any) -> PPO:
    adam = {"optimizer_class": fe.optim.Adam, "optimizer_kwargs": {"eps": 1e-5}}
    agent = PPO("MlpPolicy", "CartPole-v1", policy_kwargs=adam, **settings)
    return agent


def sac(**settings: Any) -> SAC:
    adam = {"optimizer_class": fe.optim.Adam}
    agent = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs=adam, **settings)
    agent.ent_coef_optimizer = fe.optim.Adam([agent.log_ent_coef])
    return agent


@torch.no_grad()
def polyak_update(params: Iterable[Tensor], targets: Iterable[Tensor], tau: float) -> None:
    fe.lerp_(list(targets), list(params), tau)


@contextmanager
def accelerated() -> Iterator[None]:
    targets = mock.patch("stable_baselines3.sac.sac.polyak_update", polyak_update)
    with fe.accelerate(clipping=True), targets:
        yield


def agent_for(algorithm: str, contender: str, **settings: Any) -> PPO | SAC:
    settings |= {"seed": 0, "device": "cpu"}
    if contender == "ours":
        agent = {"PPO": ppo, "SAC": sac}[algorithm](**settings)
    else:
        kind, game = {"PPO": (PPO, "CartPole-v1"), "SAC": (SAC, "Pendulum-v1")}[algorithm]
        agent = kind("MlpPolicy", game, **settings)
    for optimizer in optimizers_of(agent) if contender == "fused" else ():
        optimizer.param_groups[0]["fused"] = True
    agent.set_logger(Logger(None, []))
    return agent


def optimizers_of(agent: PPO | SAC) -> list[torch.optim.Optimizer]:
    if isinstance(agent, PPO):
        return [agent.policy.optimizer]
    return [agent.actor.optimizer, agent.critic.optimizer, agent.ent_coef_optimizer]


@contextmanager
def timing(run: Run, agent: PPO | SAC) -> Iterator[None]:
    """SB3 passes `parameters()` unread, so the walk over the modules is counted too."""
    parts = [(torch.nn.utils, "clip_grad_norm_"), (sac_module, "polyak_update")]
    parts += [(x, name) for x in optimizers_of(agent) for name in ("zero_grad", "step")]
    with ExitStack() as patches:
        for owner, name in parts:
            patches.enter_context(mock.patch.object(owner, name, run.timed(getattr(owner, name))))
        yield


def train(run: Run, algorithm: str, moves: int, turns: int) -> Iterator[tuple[int, float]]:
    rollout = {"n_steps": moves} if algorithm == "PPO" else {}  # as many updates for each move
    agent = agent_for(algorithm, run.contender, **rollout)
    yield 0, 0.0
    for _ in range(turns):
        with accelerated() if run.contender == "ours" else nullcontext(), timing(run, agent):
            agent.learn(moves, reset_num_timesteps=False)
        returns = [episode["r"] for episode in agent.ep_info_buffer][-10:]
        yield agent.num_timesteps, sum(returns) / max(len(returns), 1)


def compare(algorithm: str, turns: int | None = None, quiet: bool = False) -> dict[str, Run]:
    moves, usual = TURNS[algorithm]
    training = functools.partial(train, algorithm=algorithm, moves=moves, turns=turns or usual)
    return race(training, f"{algorithm}'s mean return in the last 10 games", quiet, update="update")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=TURNS, nargs="?", default="PPO")
    parser.add_argument("--turns", type=int, help="of 512 moves for PPO, and 110 for SAC")
    options = parser.parse_args()
    compare(options.algorithm, options.turns)
