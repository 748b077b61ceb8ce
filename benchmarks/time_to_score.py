"""CPU seconds until HalfCheetah scores 5,800: the default recipe, and Stable-Baselines3 with RL
Zoo's tuned settings.

Both have a budget of a million steps and one thread. Every 20,480 steps the clock stops, and the
most likely actions play 5 episodes. Results are kept beside this file, and only missing ones are
trained: delete a trainer's rows after it changes. One seed of Stable-Baselines3 takes about half an
hour.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from ppo_mpi.run.provenance import cpu_type

ENV, SCORE, BUDGET, EVERY, EPISODES, FIRST_SEED = "HalfCheetah-v5", 5800, 1_000_000, 20_480, 5, 21
STORE = Path(__file__).with_suffix(".jsonl")
Act = Callable[[Any], Any]


class Judge:
    """Its clock runs from when it is made, so it counts a trainer's set-up."""

    def __init__(self) -> None:
        self._env, self._origin, self._looks = gym.make(ENV), time.process_time(), 0
        self.row: dict[str, Any] = {"reached": False, "score": -math.inf}

    def is_reached(self, steps: int, policy: Callable[[], Act]) -> bool:
        if steps // EVERY > self._looks:
            seconds, self._looks = time.process_time() - self._origin, steps // EVERY
            act = policy()
            score = statistics.mean(self._play(act, seed) for seed in range(EPISODES))
            self.row = {"reached": score >= SCORE, "score": round(max(score, self.row["score"]))}
            self.row |= {"env_steps": steps, "cpu_seconds": round(seconds, 1)}
            self._origin = time.process_time() - seconds
        return self.row["reached"]

    def _play(self, act: Act, seed: int) -> float:
        (obs, _), total, is_over = self._env.reset(seed=10**6 + seed), 0.0, False
        while not is_over:
            obs, reward, terminated, truncated, _ = self._env.step(act(obs))
            total, is_over = total + float(reward), terminated or truncated
        return total


def ours(judge: Judge, seed: int) -> None:
    from ppo_mpi import Trainer, load_policy

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(ENV, total_steps=BUDGET, seed=seed, quiet=True, out=f"{folder}/run")

        def policy() -> Act:
            trainer.save_policy(f"{folder}/policy.npz")
            return load_policy(f"{folder}/policy.npz").predict

        for epoch, _ in trainer.fitter():
            if epoch % trainer.epochs == 0 and judge.is_reached(trainer.env_steps, policy):
                break


def zoo(judge: Judge, seed: int) -> None:
    """The settings are those of HalfCheetah in RL Zoo's hyperparams/ppo.yml."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    env = VecNormalize(make_vec_env(ENV, seed=seed), gamma=0.98)
    network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU}
    model = PPO(
        "MlpPolicy",
        env,
        learning_rate=2.0633e-5,
        n_steps=512,
        batch_size=64,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.92,
        clip_range=0.1,
        ent_coef=0.000401762,
        vf_coef=0.58096,
        max_grad_norm=0.8,
        policy_kwargs=network | {"net_arch": {"pi": [256, 256], "vf": [256, 256]}},
        seed=seed,
        device="cpu",
    )

    def act(obs: Any) -> Any:
        return model.predict(env.normalize_obs(obs), deterministic=True)[0]

    while model.num_timesteps < BUDGET and not judge.is_reached(model.num_timesteps, lambda: act):
        model.learn(EVERY, reset_num_timesteps=False)


TRAINERS = {"ppo_mpi": ours, "SB3": zoo}


def stored(name: str) -> list[dict[str, Any]]:
    rows = map(json.loads, STORE.read_text().splitlines() if STORE.exists() else ())
    return [row for row in rows if (row["trainer"], row["cpu"]) == (name, cpu_type())]


def measure(name: str, seed: int) -> None:
    if seed not in (row["seed"] for row in stored(name)):
        TRAINERS[name](judge := Judge(), seed)
        with STORE.open("a") as file:
            row = {"trainer": name, "seed": seed, **judge.row, "cpu": cpu_type()}
            file.write(json.dumps(row) + "\n")


def report() -> None:
    medians = {}
    for name in filter(stored, TRAINERS):
        rows = sorted(stored(name), key=lambda row: (not row["reached"], row["cpu_seconds"]))
        for row in rows:
            outcome = "reached" if row["reached"] else f"at best {row['score']:,}"
            figures = f"{row['env_steps']:,} steps and {row['cpu_seconds']:,} s"
            print(f"{name}, seed {row['seed']}: {outcome} after {figures}")
        # Falling short must not flatter us: it counts as never for us, and as on time for the peer.
        times = (
            row["cpu_seconds"] if row["reached"] or name == "SB3" else math.inf for row in rows
        )
        medians[name] = statistics.median(times)
    if len(medians) == 2:
        print(f"Ratio of the medians: {medians['SB3'] / medians['ppo_mpi']:.0f}.", end=" ")
        print("Each has its default environment: ours is compiled, and SB3's is Python's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="0 only prints the results")
    parser.add_argument("--only", choices=TRAINERS)
    flags = parser.parse_args()
    for trainer in [flags.only] if flags.only else TRAINERS:
        for number in range(flags.seeds):
            measure(trainer, FIRST_SEED + number)
    report()
