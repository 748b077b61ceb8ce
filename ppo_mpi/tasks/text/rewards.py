"""A run's rewards: each held to one finite number or None a completion, and their weighted sum."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ppo_mpi.base import streams
from ppo_mpi.base.messages import log
from ppo_mpi.config.naming import is_placeholder, load_named, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.nets.torch_backend import seeded
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.reward_functions import RewardFunction

Score = Callable[[Sequence[Prompt], Sequence[str]], Any]
S = TypeVar("S", bound=Score)
# The square of a larger one would overflow the value loss in float32.
_LARGEST = 1e18


class Scores(NamedTuple):
    """One value a completion. NaN stands where a reward, or in `total` every one, gave None."""

    total: np.ndarray
    terms: dict[str, np.ndarray]


class Rewards:
    """Functions are loaded at once, which is quick. Classifiers wait for `load_classifiers`."""

    def __init__(self, config: Config, rows: Sequence[Prompt]) -> None:
        given: Any = config.reward if isinstance(config.reward, (tuple, list)) else [config.reward]
        self._weights = config.reward_weights or [1.0] * len(given)
        if len(self._weights) != len(given):
            raise UsageError(
                f"reward_weights has {len(self._weights)} numbers, and reward names {len(given)}. "
                "Give one weight for each reward."
            )
        self._given = dict(zip(_column_names(given), given, strict=True))
        self._functions = {
            column: load_named(g, "reward")
            for column, g in self._given.items()
            if not _names_a_classifier(g, config)
        }
        if config.reward_label and len(self._functions) == len(given):
            raise UsageError("reward_label has no effect on a reward function. Leave it out.")
        self._terms, self._classifiers = self._bound_to(rows), dict[str, Reward]()

    def on(self, rows: Sequence[Prompt]) -> "Rewards":
        """The same rewards for another file, whose columns may differ. Classifiers are shared."""
        other = copy.copy(self)
        other._terms = self._bound_to(rows) if rows else {}
        return other

    def load_classifiers(self, load: Callable[[str], S]) -> list[S]:
        loaded = {c: load(name) for c, name in self._given.items() if c not in self._functions}
        self._classifiers |= {
            column: Reward(s, self._given[column]) for column, s in loaded.items()
        }
        return list(loaded.values())

    def _bound_to(self, rows: Sequence[Prompt]) -> dict[str, "Reward"]:
        names = {column: name_of(self._given[column]) for column in self._functions}
        return {c: Reward(RewardFunction(self._functions[c], n, rows), n) for c, n in names.items()}

    @property
    def columns(self) -> list[str]:
        return list(self._given)

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str], seed: int) -> Scores:
        generators = streams.global_generators()
        with seeded(seed):
            every = self._terms | self._classifiers
            terms = {column: every[column](prompts, completions) for column in self._given}
        for name in streams.generators_used_since(generators):
            log.warning(
                f"The reward function draws from the global generator of {name}, so results depend "
                "on the rank count and a resume is not exact. Seed a generator from the text."
            )
        weighted = np.array([w * t for w, t in zip(self._weights, terms.values(), strict=True)])
        unscored = np.isnan(weighted).all(0)
        if unscored.any():
            log.warning(
                "For some completions every reward returned None. They are left out of the means "
                "and of their groups; with ppo, their reward is 0. Return a number to score them."
            )
        return Scores(np.where(unscored, np.nan, np.nansum(weighted, 0)), terms)


class Reward:
    def __init__(self, score: Score, name: str) -> None:
        self._score, self._name = score, f"reward={name}"

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> np.ndarray:
        batch = f"{len(prompts)} completions, the first for {prompts[0].described}"
        try:
            returned = self._call(prompts, completions)
        except Exception as error:
            where = self._culprit(prompts, completions, type(error)) or f"a batch of {batch}"
            raise TrainingError(
                f"{self._name} raised {error!r} on {where}. Fix the function, then resume."
            ) from error
        if not isinstance(returned, list) or len(returned) != len(prompts):
            found = f"{len(returned)} values" if isinstance(returned, list) else f"{returned!r:.60}"
            raise TrainingError(
                f"{self._name} returned {found} for {batch}. Return a list with one float each."
            )
        rewards = np.array([_number(item) for item in returned])
        for row in np.flatnonzero(~(np.abs(rewards) <= _LARGEST)).tolist():
            if returned[row] is not None:
                raise TrainingError(
                    f"{self._name} returned {returned[row]!r:.60} for "
                    f"{_pair(prompts[row], completions[row])}. Return a finite float within "
                    f"±{_LARGEST:g}, or None where the reward does not apply."
                )
        return rewards

    def _call(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> Any:
        """A list, if the function returns anything like one."""
        returned = self._score(prompts, completions)
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        listed = isinstance(returned, Iterable) and not isinstance(returned, (str, bytes, Mapping))
        return list(returned) if listed else returned

    def _culprit(
        self, prompts: Sequence[Prompt], completions: Sequence[str], kind: type
    ) -> str | None:
        """The first pair on which the function fails alike when it is given that pair alone."""
        for prompt, completion in zip(prompts, completions, strict=True):
            try:
                self._call([prompt], [completion])
            except Exception as error:
                if type(error) is kind:
                    return _pair(prompt, completion)
        return None


def mean_where_scored(values: np.ndarray) -> float | None:
    scored = values[~np.isnan(values)]
    return float(scored.mean()) if len(scored) else None


def _names_a_classifier(reward: Named, config: Config) -> bool:
    if not isinstance(reward, str) or is_placeholder(reward):
        return False
    # Some hub names have no owner.
    is_on_hub = ":" not in reward and bool("/" in reward or config.reward_label)
    return is_on_hub or os.path.isdir(os.path.expanduser(reward))


def _column_names(rewards: Sequence[Named]) -> list[str]:
    """reward_ and the last part of each name. Those that would be alike are numbered."""
    columns: list[str] = []
    for reward in rewards:
        name = name_of(reward.func if isinstance(reward, partial) else reward)
        parts = re.findall(r"[^/]+" if "/" in name and ":" not in name else r"[\w-]+", name)
        column, count = f"reward_{(parts or ['model'])[-1]}", 1
        while (numbered := column + f"_{count}" * (count > 1)) in columns:
            count += 1
        columns.append(numbered)
    return columns


def _pair(prompt: Prompt, completion: str) -> str:
    return f"the prompt {prompt.described} with the completion {completion[:200]!r}"


def _number(item: Any) -> float:
    """NaN for what is not one number."""
    item = item.tolist() if hasattr(item, "tolist") else item
    item = item[0] if isinstance(item, list) and len(item) == 1 else item
    try:
        return np.nan if isinstance(item, (str, bytes)) else float(item)
    except (TypeError, ValueError, OverflowError):
        return np.nan
