"""Make Shimmy's adapter give an OpenSpiel game as OpenSpiel defines it."""

import math
import sys
from typing import Any


def mend_openspiel(game: Any) -> None:
    """The adapter that `game` is, or holds as Hanabi does."""
    if shimmy := sys.modules.get("shimmy.openspiel_compatibility"):
        for part in game, *vars(game).values():
            if isinstance(part, shimmy.OpenSpielCompatibilityV0):
                _mend(part, shimmy.OpenSpielCompatibilityV0)


def _mend(env: Any, adapter: Any) -> None:
    """Within its `step`, so that wrappers and subclasses build on the game's own rewards."""
    # Each reset loads the game again, by its bare name and these parameters.
    env.config = env.config or env._env.get_parameters()
    end_routine, before = env._end_routine, list[float]()

    def begin_step() -> bool:
        before[:], env.rewards = env.game_state.returns(), dict.fromkeys(env.rewards, 0.0)
        # It counts chance's moves against a limit that is for the players'. Every game ends itself.
        env.game_length = -math.inf
        return end_routine()

    def update_rewards() -> None:
        # It repeats the last reward while players choose at once, and drops those before a chance.
        after, ids = env.game_state.returns(), env.agent_name_id_mapping
        env.rewards = {agent: after[ids[agent]] - before[ids[agent]] for agent in env.agents}

    env._end_routine = begin_step
    if type(env)._update_rewards is adapter._update_rewards:
        env._update_rewards = update_rewards
