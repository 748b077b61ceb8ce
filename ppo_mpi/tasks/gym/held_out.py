"""The environments of `eval_env` and `eval_env_kwargs`, and whether the policy can play in them."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import gymnasium as gym

from ppo_mpi.config.naming import name_of
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import for_evaluation
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from ppo_mpi.tasks.policy_file import misfit_role

_OF_TRAINING = re.compile(r"(?:(?<=--)|(?<![\w'\"-]))env(?=[-_]kwargs|=| is <| returned)")


def held_out_config(config: Config) -> Config:
    """`for_evaluation`, stepped as training's environments are where it can be.

    An id may mean another task in EnvPool or in its vector form, as Atari's do.
    """
    own = for_evaluation(config)
    if own is config:
        return config
    is_id = isinstance(own.env, str) and not re.search("[:<]", own.env)
    registered = gym.registry.get(own.env.rpartition(":")[2]) if isinstance(own.env, str) else None
    has_form = {"envpool": is_id, "native": registered and registered.vector_entry_point}
    return own if has_form.get(config.vector) else replace(own, vector="auto")


@contextmanager
def naming_eval_env(config: Config) -> Iterator[None]:
    """What makes environments knows them as env, so its refusals get the names that were given."""
    try:
        yield
    except UsageError as error:

        def renamed(found: re.Match[str]) -> str:
            before, after = found.string[: found.start()], found.string[found.end() :]
            if config.eval_env is None and not after.startswith(("_kwargs", "-kwargs")):
                return "env"
            return "eval-env" if before.endswith("--") else "eval_env"

        option = "eval_env_kwargs" if config.eval_env is None else "eval_env"
        text = _OF_TRAINING.sub(renamed, str(error))
        is_named = text.startswith((option, f"This run's {option}"))
        raise UsageError(text if is_named else f"{option}: {text}") from error


@contextmanager
def held_out_source(spec: ModelSpec, training: EnvSource) -> Iterator[EnvSource]:
    """For the policy of `spec`. Its restarts are logged with those of `training`."""
    config = spec.config
    with naming_eval_env(config):
        # A vector factory may insist on the size that training has.
        source = EnvSource(held_out_config(config), [1, config.num_envs // config.shards])
    with closing(source):
        source.restarts = training.restarts
        source.checks.in_use = training.checks.in_use
        _check_spaces(config, spec.codecs, source.codecs)
        indices, seeds = range(source.size_to_play()), Seeds(config.seed, "evaluation")
        with naming_eval_env(config), closing(source.group(indices, seeds, is_saved=False)) as envs:
            is_masked = "mask" in envs.obs
        if is_masked != spec.masked:
            has, needs = ("an", "none") if is_masked else ("no", "one")
            raise UsageError(
                f"{_subject(config)} gives {has} action mask, and the training environment gives "
                f"{needs}. Give both a mask, or neither."
            )
        yield source


def _check_spaces(config: Config, trained: Codecs, found: Codecs) -> None:
    if role := misfit_role(trained, found):
        expected, given = (getattr(codecs, role).space for codecs in (trained, found))
        lacks_kwargs = config.eval_env and config.env_kwargs.keys() - config.eval_env_kwargs.keys()
        raise UsageError(
            f"{_subject(config)} has the {role} space {given}, but the policy needs training's, "
            f"{expected}. Evaluate on a task with the same spaces."
            + " env_kwargs do not reach eval_env: repeat them in --eval-env-kwargs."
            * bool(lacks_kwargs)
        )


def _subject(config: Config) -> str:
    if config.eval_env is None:
        return f"With eval_env_kwargs, {name_of(config.env)}"
    return f"eval_env={name_of(config.eval_env)}"
