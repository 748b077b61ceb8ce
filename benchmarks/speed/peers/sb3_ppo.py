"""Stable-Baselines3's PPO, through its own `learn`."""

from functools import partial

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

from benchmarks.speed.peers.stopwatch import Stopwatch
from benchmarks.speed.workloads import LEARNING_RATE, MINATAR_GAME, Workload


class SmallEncoder(BaseFeaturesExtractor):
    """The layers of our `--encoder small`."""

    def __init__(self, space: gym.Space, features: int) -> None:
        super().__init__(space, features)
        (height, width, channels), nn = space.shape, torch.nn
        dense = nn.Linear(16 * (height - 2) * (width - 2), features)
        convolution = nn.Conv2d(channels, 16, 3)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), dense, nn.ReLU())

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels.permute(0, 3, 1, 2))


def make_env(workload: Workload) -> gym.Env:
    if workload.minatar:
        from minatar.gym import BaseEnv

        return BaseEnv(**MINATAR_GAME)
    if not workload.atari:
        return gym.make(workload.env)
    import ale_py

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(workload.env, frameskip=1), frame_skip=4)
    return gym.wrappers.FrameStackObservation(env, 4)


def make_vector(workload: Workload, kind: str) -> VecEnv:
    factories = [partial(make_env, workload)] * workload.num_envs
    # Forked workers need not import torch again, which 64 of them would take a minute to do.
    kinds = {
        "DummyVecEnv": DummyVecEnv,
        "SubprocVecEnv": partial(SubprocVecEnv, start_method="fork"),
    }
    return VecMonitor(kinds[kind](factories))


class Timing(BaseCallback):
    """An iteration ends where the next rollout starts."""

    def __init__(self, watch: Stopwatch) -> None:
        super().__init__()
        self.watch = watch
        self.grad_steps = 0
        self.going = True

    def _on_training_start(self) -> None:
        self.model.policy.optimizer.register_step_post_hook(self._count)
        self.watch.start()

    def _count(self, *_: object) -> None:
        self.grad_steps += 1

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps:
            self.watch.end_iteration(self.model.num_timesteps, self.grad_steps)
            self.going = not self.watch.done

    def _on_step(self) -> bool:
        return self.going


def main() -> None:
    watch = Stopwatch()
    workload = watch.workload
    envs = make_vector(workload, watch.setting["vector"])
    torch.set_num_threads(watch.setting["threads"])
    hidden = list(workload.hidden)
    network = {"net_arch": {"pi": hidden, "vf": hidden}, "activation_fn": torch.nn.Tanh}
    if workload.minatar:
        network = {"net_arch": [], "features_extractor_class": SmallEncoder}
        network["features_extractor_kwargs"] = {"features": hidden[0]}
    model = PPO(
        "CnnPolicy" if workload.atari else "MlpPolicy",
        envs,
        learning_rate=LEARNING_RATE,
        n_steps=workload.rollout_steps,
        batch_size=workload.batch_size,
        n_epochs=workload.epochs,
        policy_kwargs=None if workload.atari else network,
        device=watch.setting.get("device", "cpu"),
        seed=0,
    )
    model.learn(10**12, callback=Timing(watch))
    envs.close()
    watch.write()


if __name__ == "__main__":
    main()
