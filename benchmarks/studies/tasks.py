"""The tasks on which the default recipe is measured, and their baselines."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TUNED: dict[str, dict[str, Any]] = tomllib.loads(Path(__file__).with_name("tuned.toml").read_text())
# What those settings scored as the presets of version 0.1.0, over 10 seeds with one shard.
AS_PRESETS = {
    "LunarLander": "289 (287 to 290)",
    "BipedalWalker": "258 (205 to 289)",
    "HalfCheetah": "6,239 (5,843 to 6,784)",
    "Hopper": "3,085 (2,773 to 3,251)",
    "Walker2d": "4,595 (3,916 to 4,919)",
    "Ant": "4,597 (4,061 to 4,889)",
    "Humanoid": "5,317 (4,965 to 5,532)",
    "Swimmer": "360 (354 to 361)",
}


@dataclass(frozen=True)
class Task:
    env: str
    steps: int
    # Whether the recipe was tuned on it.
    is_seen: bool
    # Another trainer's PPO, and where its figure is from.
    published: str = ""
    episodes: int = 10
    # What defines the task, for every trainer.
    options: dict[str, Any] = field(default_factory=dict)
    has_sb3_arm: bool = False


def _control(name: str, is_seen: bool, cleanrl: int) -> Task:
    return Task(f"shimmy:dm_control/{name}-v0", 500_000, is_seen, f"{cleanrl}, CleanRL at 1M")


def _beside_sb3(env: str, steps: int, is_seen: bool, **options: Any) -> Task:
    return Task(env, steps, is_seen, episodes=50, options=options, has_sb3_arm=True)


def _minatar(game: str, is_seen: bool) -> Task:
    kwargs = {"game": game, "use_minimal_action_set": True}
    limit = ["gymnasium.wrappers:TimeLimit(10000)"]
    return _beside_sb3("minatar.gym:BaseEnv", 300_000, is_seen, env_kwargs=kwargs, wrappers=limit)


TASKS = {
    "CartPole": Task("CartPole-v1", 100_000, True, "500, RL Zoo", 50),
    "Pendulum": Task("Pendulum-v1", 100_000, True, "−172, RL Zoo", 50),
    "Acrobot": Task("Acrobot-v1", 500_000, False, "−86, CleanRL", 50),
    "MountainCar": Task("MountainCar-v0", 500_000, True, episodes=50),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 100_000, True, episodes=50),
    "LunarLander": Task("LunarLander-v3", 1_000_000, False, "242, RL Zoo"),
    "BipedalWalker": Task("BipedalWalker-v3", 400_000, False, "288, RL Zoo at 5M"),
    "HalfCheetah-300k": Task("HalfCheetah-v5", 300_000, True, "5,784, Tianshou at 1M"),
    "Hopper-300k": Task("Hopper-v5", 300_000, True, "2,609, Tianshou at 1M"),
    "HalfCheetah": Task("HalfCheetah-v5", 1_000_000, True, "5,784, Tianshou"),
    "Hopper": Task("Hopper-v5", 1_000_000, True, "2,609, Tianshou"),
    "Walker2d": Task("Walker2d-v5", 1_000_000, False, "3,589, Tianshou"),
    "Ant": Task("Ant-v5", 1_000_000, True, "3,258, Tianshou"),
    "Humanoid": Task("Humanoid-v5", 1_000_000, False, "787, Tianshou"),
    "Swimmer": Task("Swimmer-v5", 1_000_000, True, "282, RL Zoo"),
    "cartpole-swingup": _control("cartpole-swingup", True, 641),
    "pendulum-swingup": _control("pendulum-swingup", True, 243),
    "walker-walk": _control("walker-walk", True, 393),
    "walker-stand": _control("walker-stand", False, 564),
    "reacher-easy": _control("reacher-easy", False, 626),
    "cheetah-run": _control("cheetah-run", False, 433),
    "Breakout": _minatar("breakout", True),
    "Asterix": _minatar("asterix", False),
    "DoorKey": _beside_sb3(
        "minigrid:MiniGrid-DoorKey-5x5-v0",
        100_000,
        False,
        wrappers=["minigrid.wrappers:ImgObsWrapper"],
    ),
    "RepeatPrevious": _beside_sb3(
        "popgym:popgym-RepeatPreviousEasy-v0", 100_000, False, recurrent="gru"
    ),
}
# For the ablation.
SHORT = {
    "Walker2d-200k": Task("Walker2d-v5", 200_000, False),
    "LunarLander-200k": Task("LunarLander-v3", 200_000, False),
    "reacher-easy-100k": Task("shimmy:dm_control/reacher-easy-v0", 100_000, False),
}
TASKS |= SHORT


def tuned(env: str) -> dict[str, Any]:
    return {"env": env, "preset": "textbook"} | TUNED[env]
