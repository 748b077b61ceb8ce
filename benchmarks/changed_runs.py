"""How fast a run stays when its network or loss is changed, beside sb3-contrib's RecurrentPPO.

python -m benchmarks.changed_runs [--rounds 3] [--seconds 1.5] [--only WORD]
python -m benchmarks.changed_runs --popgym [--seeds 3] [--limit 120]

Everything runs in this process, on one thread, and is timed by its CPU time. It needs the `bench`
extra.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from benchmarks.speed.workloads import HIDDEN, LEARNING_RATE, NARROW
from ppo_mpi import Trainer

Options = dict[str, Any]
# Called after each iteration with the env steps and the mean return so far. True ends the run.
Watcher = Callable[[int, float | None], bool]

SIZES = ("env", "num_envs", "rollout_steps", "batch_size", "epochs")
PLAIN = {name: getattr(NARROW, name) for name in SIZES} | {"lr": LEARNING_RATE, "gamma": 0.99}
RECALL = PLAIN | {"env": "popgym:popgym-RepeatPreviousEasy-v0", "lr": 2e-3, "gamma": 0.5}
SOLVED, MEMORY_SIZE = 0.95, 64


def mlp(
    observation_space: Any, action_space: Any, norm: type[nn.Module] = nn.LayerNorm
) -> nn.Module:
    layers, inputs = nn.Sequential(), gym.spaces.flatdim(observation_space)
    for width in HIDDEN:
        layers.extend([nn.Linear(inputs, width), norm(width), nn.Tanh()])
        inputs = width
    return layers


def small_values(batch: Any, outputs: Any) -> dict[str, Tensor]:
    return {"small_values": 1e-4 * outputs["value"].square()}


def clipped(batch: Any, outputs: Any) -> Tensor:
    ratio, advantage = (outputs["logp"] - batch["logp"]).exp(), batch["advantage"]
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def ours(options: Options, watch: Watcher) -> None:
    fixed = {"preset": "textbook", "vector": "sync", "total_steps": None, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            out=f"{folder}/run",
            hidden=HIDDEN,
            **{"backend": "fused", "shards": 1} | fixed | options,
        )
        for epoch, _ in trainer.fitter():
            iteration, is_within = divmod(epoch, options["epochs"])
            steps = iteration * options["num_envs"] * options["rollout_steps"]
            if not is_within and watch(steps, trainer.metrics.get("episode_return")):
                trainer.stop()


def recurrent_ppo(options: Options, watch: Watcher) -> None:
    """With our network: for policy and value each, the MLP, then an LSTM, then a linear head."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, HIDDEN[-1])
            self.layers = mlp(space, None, nn.Identity)

        def forward(self, obs: Tensor) -> Tensor:
            return self.layers(obs.flatten(1))

    network = {"features_extractor_class": Extractor, "share_features_extractor": False}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecMonitor(DummyVecEnv([partial(gym.make, options["env"])] * options["num_envs"])),
        learning_rate=options["lr"],
        n_steps=options["rollout_steps"],
        batch_size=options["batch_size"],
        n_epochs=options["epochs"],
        gamma=options["gamma"],
        policy_kwargs=network | {"lstm_hidden_size": MEMORY_SIZE, "net_arch": []},
        device="cpu",
        seed=options.get("seed", 0),
    )
    mean_return = None
    while not (model.num_timesteps and watch(model.num_timesteps, mean_return)):
        model.learn(1, reset_num_timesteps=False)
        returns = [episode["r"] for episode in model.ep_info_buffer or ()]
        mean_return = statistics.fmean(returns) if returns else None


# Each run's trainer and options, and the run that it is compared with.
RUNS: dict[str, tuple[Callable[[Options, Watcher], None], Options, str | None]] = {
    "plain": (ours, {}, None),
    "own MLPs with LayerNorm": (ours, {"model": mlp, "networks": "dual"}, "plain"),
    "shared torso": (ours, {"networks": "shared"}, "plain"),
    "extra_loss": (ours, {"extra_loss": small_values}, "plain"),
    "policy_loss": (ours, {"policy_loss": clipped}, "plain"),
    "GRU, chunks of 16": (ours, {"recurrent": "gru"}, "plain"),
    "LSTM, chunks of 16": (ours, {"recurrent": "lstm"}, "plain"),
    "LSTM, chunks of 128": (ours, {"recurrent": "lstm", "chunk_steps": 128}, "RecurrentPPO"),
    "RecurrentPPO": (recurrent_ppo, {}, None),
    "torch backend": (ours, {"backend": "torch"}, "plain"),
    "torch backend, 8 shards": (ours, {"backend": "torch", "shards": 8}, "torch backend"),
}


def rate(name: str, seconds: float) -> float:
    """Env steps a CPU second, after the first iteration."""
    train, options, _ = RUNS[name]
    marks: list[tuple[int, float]] = []

    def watch(steps: int, mean_return: float | None) -> bool:
        marks.append((steps, time.process_time()))
        return marks[-1][1] - marks[0][1] > seconds

    train(PLAIN | options, watch)
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def compare_speeds(rounds: int, seconds: float, only: str) -> None:
    asked = [name for name in RUNS if only in name]
    names = [name for name in RUNS if name in asked or any(RUNS[n][2] == name for n in asked)]
    rates = [{name: rate(name, seconds) for name in names} for _ in range(rounds)]
    print("| Run | Env steps a CPU second | Ratio | Range | To |\n|---|---|---|---|---|")
    for name in names:
        other, ratio = RUNS[name][2], " | | "
        if other in names:
            ratios = [found[name] / found[other] for found in rates]
            ratio = (
                f"{statistics.median(ratios):.2f} | {min(ratios):.2f}–{max(ratios):.2f} | {other}"
            )
        print(f"| {name} | {statistics.median(found[name] for found in rates):,.0f} | {ratio} |")


def time_to_solve(train: Callable[[Options, Watcher], None], options: Options, limit: float) -> str:
    start, ends = time.process_time(), []

    def watch(steps: int, mean_return: float | None) -> bool:
        seconds, reached = time.process_time() - start, mean_return or 0
        if reached >= SOLVED or seconds > limit:
            ends.append(f"{reached:.2f} | {steps:,} | {seconds:.1f}")
        return bool(ends)

    train(RECALL | options, watch)
    return ends[0]


def compare_recall(seeds: int, limit: float, only: str) -> None:
    print("| Trainer | Seed | Return | Env steps | CPU seconds |\n|---|---|---|---|---|")
    for name in ("GRU, chunks of 16", "LSTM, chunks of 16", "RecurrentPPO"):
        train, options, _ = RUNS[name]
        if only in name:
            rate(name, 0)  # imports, and any compiling
            for seed in range(1, seeds + 1):
                found = time_to_solve(train, options | {"seed": seed}, limit)
                print(f"| {name} | {seed} | {found} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each run in a round")
    parser.add_argument("--only", default="", help="the runs with this word in their name")
    parser.add_argument("--popgym", action="store_true", help="time RepeatPreviousEasy instead")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=120, help="CPU seconds for each seed")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.popgym:
        compare_recall(given.seeds, given.limit, given.only)
    else:
        compare_speeds(given.rounds, given.seconds, given.only)


if __name__ == "__main__":
    main()
