"""The standard preprocessing of Atari games."""

from typing import Any

import gymnasium as gym

from ppo_mpi.errors import UsageError, import_extra


def preprocessed(env: Any) -> gym.Env:
    if not hasattr(env.unwrapped, "ale"):
        raise UsageError("atari_preprocessing needs an ALE game. Pass --no-atari-preprocessing.")
    import_extra("cv2", "atari", "Atari preprocessing")
    return gym.wrappers.AtariPreprocessing(env, noop_max=30, frame_skip=4, screen_size=84)
