"""A run's rewards, each a user's function or a classifier, and their weighted sum."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import borrowed_global_generators
from ppo_mpi.config.arguments import Call, stored_name
from ppo_mpi.config.binding import load_bound
from ppo_mpi.config.naming import is_placeholder, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.classifier import Classifier
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.reward_function import RewardFunction, Sample, reward_in

Scorer = RewardFunction | Classifier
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
        made: dict[Any, Any] = {}
        self._functions = {
            column: load_bound(g, "reward", config.seed, made)
            for column, g in self._given.items()
            if not _names_a_classifier(g, config)
        }
        if config.reward_label and len(self._functions) == len(given):
            raise UsageError("reward_label has no effect on a reward function. Leave it out.")
        self._is_chat = config.chat_template
        self._bind(rows)
        self.classifiers: dict[str, Classifier] = {}
        self.columns = list(self._given)

    def on(self, rows: Sequence[Prompt]) -> "Rewards":
        """The same rewards for another file, whose columns may differ. Classifiers are shared."""
        other = copy.copy(self)
        other._bind(rows)
        return other

    def load_classifiers(self, config: Config, device: torch.device, pulse: Pulse) -> None:
        for column, name in self._given.items():
            if column not in self._functions:
                self.classifiers[column] = Classifier(name, config, device, pulse)

    def _bind(self, rows: Sequence[Prompt]) -> None:
        self._bound = {
            column: RewardFunction(function, stored_name(self._given[column]), rows, self._is_chat)
            for column, function in self._functions.items()
        }

    def __call__(self, samples: Sequence[Sample], seed: int) -> Scores:
        with borrowed_global_generators(seed):
            every = self._bound | self.classifiers
            terms = {column: _scored(every[column], samples) for column in self._given}
        weighted = np.array([w * t for w, t in zip(self._weights, terms.values(), strict=True)])
        unscored = np.isnan(weighted).all(0)
        if unscored.any():
            log.warning(
                "For some completions every reward returned None. They are left out of the means "
                "and of their groups; with ppo, their reward is 0. Return a number to score them."
            )
        return Scores(np.where(unscored, np.nan, np.nansum(weighted, 0)), terms)


def _scored(score: Scorer, samples: Sequence[Sample]) -> np.ndarray:
    """Holds a reward to one finite number, or None, for each completion."""
    name = f"reward={score.name}"
    batch = f"{len(samples)} completions, the first for {samples[0].prompt.described}"
    try:
        returned = _listed(score(samples))
    except Exception as error:
        where = _culprit(score, samples, type(error)) or f"a batch of {batch}"
        raise TrainingError(
            f"{name} raised {error!r} on {where}. Fix the function, then resume."
        ) from error
    if not isinstance(returned, list) or len(returned) != len(samples):
        found = f"{len(returned)} values" if isinstance(returned, list) else f"{returned!r:.60}"
        raise TrainingError(
            f"{name} returned {found} for {batch}. Return a list with one float each."
        )
    returned = list(map(reward_in, returned))
    rewards = np.array([_number(item) for item in returned])
    for row in np.flatnonzero(~(np.abs(rewards) <= _LARGEST)).tolist():
        if returned[row] is not None:
            raise TrainingError(
                f"{name} returned {returned[row]!r:.60} for "
                f"{_pair(samples[row])}. Return a finite float within "
                f"±{_LARGEST:g}, or None where the reward does not apply."
            )
    return rewards


def _culprit(score: Scorer, samples: Sequence[Sample], kind: type) -> str | None:
    """The first pair on which the function fails alike when it is given that pair alone."""
    for sample in samples:
        try:
            _listed(score([sample]))
        except Exception as error:
            if type(error) is kind:
                return _pair(sample)
    return None


def _listed(returned: Any) -> Any:
    """A list, if a function returned anything like one."""
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    is_like_one = isinstance(returned, Iterable) and not isinstance(returned, (str, bytes, Mapping))
    return list(returned) if is_like_one else returned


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
        if call := Call.read(name, "reward"):
            name = call.method or call.name
        parts = re.findall(r"[^/]+" if "/" in name and ":" not in name else r"[\w-]+", name)
        column, count = f"reward_{(parts or ['model'])[-1]}", 1
        while (numbered := column + f"_{count}" * (count > 1)) in columns:
            count += 1
        columns.append(numbered)
    return columns


def _pair(sample: Sample) -> str:
    return f"the prompt {sample.prompt.described} with the completion {sample.completion[:200]!r}"


def _number(item: Any) -> float:
    """NaN for what is not one number."""
    item = item.tolist() if hasattr(item, "tolist") else item
    item = item[0] if isinstance(item, list) and len(item) == 1 else item
    try:
        return np.nan if isinstance(item, (str, bytes)) else float(item)
    except (TypeError, ValueError, OverflowError):
        return np.nan
