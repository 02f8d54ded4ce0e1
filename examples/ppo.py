"""PPO learns to balance Gymnasium's CartPole, with each of three AdamWs. Needs gymnasium.

Small networks and small batches make the update a large share of the time. Rounding differences
soon change an action, so the runs part ways; each still does the same amount of work.
"""

import argparse
import functools
from collections import deque
from collections.abc import Iterator

import gymnasium
import torch
from comparison import Run, race
from torch import Tensor, nn

ENVIRONMENTS, HORIZON, EPOCHS, BATCH = 8, 128, 8, 64
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.8, 0.2


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Games:
    """Several games side by side, each started again when it ends."""

    def __init__(self) -> None:
        self.games = [gymnasium.make("CartPole-v1") for _ in range(ENVIRONMENTS)]
        starts = [game.reset(seed=seed)[0].tolist() for seed, game in enumerate(self.games)]
        self.states = torch.tensor(starts)
        self.returns = [0.0] * ENVIRONMENTS
        self.finished: deque[float] = deque(maxlen=10)

    def step(self, actions: Tensor) -> list[Tensor]:
        """The state reached, the reward, whether the pole fell, and whether the game ended."""
        outcomes, states = [], []
        for index, (game, action) in enumerate(zip(self.games, actions.tolist(), strict=True)):
            state, reward, fell, timed_out, _ = game.step(action)
            outcomes.append((state.tolist(), reward, fell, fell or timed_out))
            self.returns[index] += reward
            if fell or timed_out:
                self.finished.append(self.returns[index])
                self.returns[index], state = 0.0, game.reset()[0]
            states.append(state.tolist())
        self.states = torch.tensor(states)
        return [torch.tensor(column) for column in zip(*outcomes, strict=True)]


@torch.no_grad()
def play(
    games: Games, actor: nn.Module, critic: nn.Module, generator: torch.Generator
) -> list[Tensor]:
    """States, actions, their log-probabilities, advantages and value targets, a row a move."""
    moves = []
    for _ in range(HORIZON):
        states, policy = games.states, actor(games.states).log_softmax(-1)
        actions = torch.multinomial(policy.exp(), 1, generator=generator)
        moves.append((states, actions, policy.gather(1, actions), *games.step(actions[:, 0])))
    columns = map(torch.stack, zip(*moves, strict=True))
    states, actions, log_probs, reached, rewards, fell, ended = columns
    values = critic(states)[..., 0]
    advantages = rewards + DISCOUNT * critic(reached)[..., 0] * ~fell - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += DISCOUNT * TRACE_DECAY * advantages[t + 1] * ~ended[t]
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return [x.flatten(0, 1) for x in (states, actions, log_probs, scaled, advantages + values)]


def train(run: Run, steps: int) -> Iterator[tuple[int, float]]:
    torch.manual_seed(0)
    actor, critic, games = network(2), network(1), Games()
    generator = torch.Generator().manual_seed(0)
    update = run.clip_and_adamw(nn.ModuleList([actor, critic]), 0.5, lr=1e-3, weight_decay=0.0)
    yield 0, 0.0
    moves = ENVIRONMENTS * HORIZON
    for played in range(0, steps, moves):
        experience = play(games, actor, critic, generator)
        for _ in range(EPOCHS):
            for rows in torch.randperm(moves, generator=generator).split(BATCH):
                states, actions, before, advantages, targets = (x[rows] for x in experience)
                ratio = (actor(states).log_softmax(-1).gather(1, actions) - before).exp()[:, 0]
                gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                error = nn.functional.mse_loss(critic(states)[:, 0], targets)
                (0.5 * error - gain.mean()).backward()
                update()
        yield played + moves, sum(games.finished) / len(games.finished)


def compare(steps: int = 30_000, quiet: bool = False) -> dict[str, Run]:
    score = "Mean return of the last 10 games (at most 500)"
    return race(functools.partial(train, steps=steps), score, quiet)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="moves to play")
    compare(parser.parse_args().steps)
