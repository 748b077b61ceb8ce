"""ale-py's games with the standard preprocessing, and with a state that can be saved."""

from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.errors import UsageError, import_extra

FRAME_SKIP = 4


def ale_settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """For `gym.make`. The wrappers skip frames and repeat actions, so the emulator must not."""
    # The preprocessing reads the screen itself, and a grey one is the cheapest to throw away.
    return kwargs | {"frameskip": 1, "repeat_action_probability": 0.0, "obs_type": "grayscale"}


def preprocessed(env: Any, kwargs: dict[str, Any]) -> gym.Env:
    """`kwargs` are those that `ale_settings` replaced, or none for a user's own factory."""
    if not hasattr(env.unwrapped, "ale"):
        raise UsageError("atari_preprocessing needs an ALE game. Pass --no-atari-preprocessing.")
    import_extra("cv2", "atari", "Atari preprocessing")
    env = StickyActions(env, kwargs.get("repeat_action_probability", 0.0))
    try:
        env = gym.wrappers.AtariPreprocessing(env, frame_skip=kwargs.get("frameskip", FRAME_SKIP))
    except (ValueError, TypeError, AssertionError) as error:
        raise UsageError(
            f"atari_preprocessing does not fit this game: {error} Pass --no-atari-preprocessing, "
            "or have your factory make it with frameskip=1."
        ) from error
    # A factory may have added wrappers of its own, or left ALE's sticky actions on.
    return SavedGame(env) if kwargs else env


class StickyActions(gym.Wrapper):
    """Each frame keeps the last action by chance. ALE's own version hides that action's state."""

    def __init__(self, env: gym.Env, chance: float) -> None:
        super().__init__(env)
        self._chance = chance
        self.held_action: Any = None

    def reset(self, **options: Any) -> Any:
        self.held_action = np.zeros(self.action_space.shape or (), self.action_space.dtype)[()]
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        if not self._chance or self.np_random.random() >= self._chance:
            self.held_action = action
        return self.env.step(self.held_action)


class SavedGame(gym.Wrapper):
    """Saves the emulator, the held action and the screens of the preprocessing."""

    saves_inner_layers = True

    def state_dict(self) -> dict[str, Any]:
        emulator = self.get_wrapper_attr("ale").cloneState(include_rng=True).serialize()
        return {
            "emulator": np.frombuffer(emulator, np.uint8),
            "action": np.array(self.get_wrapper_attr("held_action")),
            "screens": np.array(self.get_wrapper_attr("obs_buffer")),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from ale_py import ALEState

        self.get_wrapper_attr("ale").restoreState(ALEState(state["emulator"].tobytes()))
        self.set_wrapper_attr("held_action", state["action"][()])
        self.set_wrapper_attr("obs_buffer", list(state["screens"].copy()))
