"""Stable-Baselines3's learning curve under our options."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class Curve(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.columns: dict[str, list[Any]] = {"env_steps": [], "episode_return": []}

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        latest = [episode["r"] for episode in self.model.ep_info_buffer or ()]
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
