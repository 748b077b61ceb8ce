"""Stable-Baselines3's learning curve under our options, or under its own defaults."""

import time
from typing import Any

import numpy as np
import torch
from gymnasium.wrappers import FlattenObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from ppo_mpi.config.resolve import resolve
from ppo_mpi.config.values import read_options
from ppo_mpi.tasks.gym.source import EnvSource


class Curve(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.columns: dict[str, list[Any]] = {"env_steps": [], "episode_return": []}
        self.columns["cpu_seconds"], self._start = [], time.process_time()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        latest = [episode["r"] for episode in self.model.ep_info_buffer or ()]
        self.columns["cpu_seconds"].append(time.process_time() - self._start)
        self.columns["env_steps"].append(self.model.num_timesteps)
        self.columns["episode_return"].append(float(np.mean(latest)) if latest else None)


def train_sb3(options: dict[str, Any], seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        make_vec_env(options["env"], options["num_envs"], seed=1000 * seed),
        learning_rate=options["lr"],
        n_steps=options["rollout_steps"],
        batch_size=options["batch_size"],
        n_epochs=options["epochs"],
        gamma=options["gamma"],
        seed=seed,
        device="cpu",
    )
    curve = Curve()
    model.learn(options["total_steps"], callback=curve)
    return curve.columns


def train_with_defaults(options: dict[str, Any], episodes: int, seed: int) -> dict[str, Any]:
    """Its convolutions need 36 pixels a side, so small images go to its MLP. It has no GRU."""
    torch.set_num_threads(1)
    source = EnvSource(resolve(read_options(options | {"vector": "sync"}), 1))
    training, test = (
        make_vec_env(lambda: FlattenObservation(source.single()), seed=1000 * seed + offset)
        for offset in (0, 500)
    )
    kind, policy = (RecurrentPPO, "MlpLstmPolicy") if "recurrent" in options else (PPO, "MlpPolicy")
    model, curve = kind(policy, training, seed=seed, device="cpu"), Curve()
    model.learn(options["total_steps"], callback=curve)
    return curve.columns | {"final": float(evaluate_policy(model, test, episodes)[0])}
