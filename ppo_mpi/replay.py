"""Replay the episode that an environment failed in: one environment, no MPI, no run folder."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.errors import UsageError


def main(words: Sequence[str]) -> int:
    parser = Parser("replay", __doc__)
    add = parser.add_argument
    add("file", type=Path, help="a run's failed_episode.safetensors")
    add("--env", help="module:factory, if the run's cannot be imported by name")
    add("--env-kwargs", metavar="JSON", help="laid over the run's")
    add("--trust", action="store_true", help="run the code that another user's run names")
    flags = parser.parse_args(words)

    from ppo_mpi.base.bundles import NOTED, read_bundle
    from ppo_mpi.base.encoding import decode
    from ppo_mpi.base.files import FAILED_EPISODE
    from ppo_mpi.config.naming import is_placeholder
    from ppo_mpi.config.options import Config
    from ppo_mpi.config.sharing import check_secrets, revealed
    from ppo_mpi.config.trust import Origin
    from ppo_mpi.config.values import read_value
    from ppo_mpi.tasks.gym.source import EnvSource

    path = flags.file / FAILED_EPISODE if flags.file.is_dir() else flags.file
    arrays, saved = read_bundle(path, "episode")
    given = {"env": flags.env} if flags.env else {}
    options: dict[str, Any] = revealed(decode(saved["options"], arrays)) | given
    Origin.of(path, flags.trust, NOTED in saved).check(options, given)
    options["env_kwargs"] |= read_value("env_kwargs", flags.env_kwargs)
    check_secrets(options)
    if is_placeholder(options["env"]):
        raise UsageError(
            f"The environment was {options['env']}, which cannot be imported by name. "
            "Put it in a module, and pass --env MODULE:FACTORY."
        )
    episode = decode(saved["episode"], arrays)
    print(
        f"Replaying {len(episode['actions'])} steps of environment {episode['index']}.", flush=True
    )
    options["vector"] = "sync"
    with closing(EnvSource(Config(**options))) as source:
        _play_again(source, episode)
    print("The episode ran with no failure: its cause lies outside the episode's own steps.")
    return 0


def _play_again(source: Any, episode: dict[str, Any]) -> None:
    """With the checks that training makes."""
    from ppo_mpi.tasks.gym.group import env_error
    from ppo_mpi.tasks.gym.restore import reenact

    codecs, ended = source.codecs, False
    with closing(source.single()) as env:

        def check(obs: Any, reward: Any, clock: int) -> None:
            if fault := codecs.fault_in(codecs.observation.encode_each([obs]), [float(reward)]):
                raise env_error(fault, [episode["index"]], clock)

        steps = reenact(env, episode, list(episode["calls"]), codecs.action.decode_each)
        for clock, (obs, reward, ended) in enumerate(steps, episode["origin"][2]):  # noqa: B007
            check(obs, reward, clock)
        if ended:  # then it was the next reset that failed
            check(env.reset()[0], 0.0, clock)


if __name__ == "__main__":
    sys.exit(run_command(main))
