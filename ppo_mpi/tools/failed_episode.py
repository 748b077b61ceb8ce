"""Play a saved episode again, with the checks that training makes."""

from contextlib import closing
from typing import Any

from ppo_mpi.tasks.gym.group import env_error
from ppo_mpi.tasks.gym.restore import replay
from ppo_mpi.tasks.gym.source import EnvSource


def replay_failure(source: EnvSource, episode: dict[str, Any]) -> None:
    codecs, ended = source.codecs, False
    with closing(source.single()) as env:

        def check(obs: Any, reward: Any, clock: int) -> None:
            if fault := codecs.fault_in(codecs.observation.encode_each([obs]), [float(reward)]):
                raise env_error(fault, [episode["index"]], clock)

        steps = replay(env, episode, list(episode["calls"]), codecs.action.decode_each)
        for clock, (obs, reward, ended) in enumerate(steps, episode["origin"][2]):  # noqa: B007
            check(obs, reward, clock)
        if ended:  # then it was the next reset that failed
            check(env.reset()[0], 0.0, clock)
