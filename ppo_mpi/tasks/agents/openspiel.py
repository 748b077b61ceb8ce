"""Make Shimmy's adapter give an OpenSpiel game as OpenSpiel defines it."""

import math
import sys
from typing import Any


def mend_openspiel(game: Any) -> None:
    """The adapter that `game` is, or holds as Hanabi does. In place, so wrappers see the same."""
    if shimmy := sys.modules.get("shimmy.openspiel_compatibility"):
        for part in game, *vars(game).values():
            if isinstance(part, shimmy.OpenSpielCompatibilityV0):
                _mend(part)


def _mend(env: Any) -> None:
    # Each reset loads the game again, by its bare name and these parameters.
    env.config = env.config or env._env.get_parameters()
    shimmys_step = env.step

    def step(action: Any) -> None:
        before = env.game_state.returns()
        owed = env._cumulative_rewards | {env.agent_selection: 0.0}
        # It counts chance's moves against a limit that is for the players'. Every game ends itself.
        env.game_length = -math.inf
        shimmys_step(action)
        # It repeats the last reward while players choose at once, and drops those before a chance.
        after, ids = env.game_state.returns(), env.agent_name_id_mapping
        env.rewards = {agent: after[ids[agent]] - before[ids[agent]] for agent in env.agents}
        env._cumulative_rewards |= {a: owed[a] + reward for a, reward in env.rewards.items()}

    env.step = step
