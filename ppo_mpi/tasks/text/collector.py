"""One shard's rollout of text: decode, score, and lay the tokens out as steps.

A KL penalty in each token's reward holds the policy near the starting model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import add
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.base.moments import moments_of
from ppo_mpi.base.streams import derived_seed, stream
from ppo_mpi.base.trees import Tree, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.advantages import all_equal
from ppo_mpi.learn.rollout import Report, Rollout, Tracks, build_rollouts
from ppo_mpi.learn.state import Call, Episode, RunState
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.reward_function import Sample
from ppo_mpi.tasks.text.rewards import Rewards, Scores
from ppo_mpi.tasks.text.tokens import decoded, right_padded

# The adaptive coefficient changes by at most a factor of e^0.2 over this many completions.
_HORIZON = 128
_MAX_ERROR = 0.2
_MAX_SCALE = 1e6


@dataclass(frozen=True)
class TextReport:
    """Sums over a shard's completions, and those of them that are logged, by environment."""

    kl: float
    tokens: int
    ended: int
    equal_groups: int
    # [2, rewards]: each reward's sum, and how many completions it applied to.
    terms: np.ndarray
    decode_gaps: list[float]
    samples: list[tuple[int, dict[str, Any]]]

    def __add__(self, other: "TextReport") -> "TextReport":
        return TextReport(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class TextCollector:
    """It has no state: a completion's prompt and noise follow from its number in the run."""

    shards: range
    config: Config
    state: RunState
    backend: TextBackend
    prompts: Sequence[Prompt]
    tokenizer: Any
    rewards: Rewards
    kl_coefficient: Callable[[], float]

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        played = (self._play(shard, num_envs) for shard in self.shards)
        return [rollout for tracks in played for rollout in build_rollouts(tracks, self.state.plan)]

    def call(self, call: Call) -> None:
        raise UsageError("With lm there are no environments to call. Leave out call_envs.")

    def state_dicts(self) -> list[dict[str, Any]]:
        return [{} for _ in self.shards]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        pass

    def _play(self, shard: int, num_envs: int) -> Tracks:
        """A track for each completion, and a step for each token."""
        config, backend, limit = self.config, self.backend, self.config.max_new_tokens
        size = config.completions_a_prompt
        indices = completions_of(shard, config.shards, num_envs, size)
        numbers = [self.state.env_steps + index for index in indices]
        picked = [prompt_index(config.seed, len(self.prompts), n // size) for n in numbers]
        prompts = [self.prompts[index] for index in picked]
        encoded = [prompt.tokens for prompt in prompts]
        noise = [1 - stream(config.seed, "tokens", n).random(limit, np.float32) for n in numbers]
        found, context = backend.decode(encoded, np.stack(noise))._asdict(), right_padded(encoded)
        reference = backend.reference_logp(found | context) if config.has_reference else None
        log_ratio = found["logp"] - (found["logp"] if reference is None else reference)

        stops = backend.decoder.stops
        samples = decoded(self.tokenizer, stops, config, prompts, found)
        start = perf_counter()
        scores = self.rewards(samples, derived_seed(config.seed, "reward", numbers[0]))
        seconds = perf_counter() - start

        bound, unscored = config.clip_reward or np.inf, np.isnan(scores.total)
        score, coefficient = scores.total.clip(-bound, bound), self.kl_coefficient()
        # With grpo the KL is a term of the loss, and not of the reward.
        in_loss = config.algo == "grpo" and reference is not None
        valid, lengths = found["valid"], found["valid"].sum(1)
        last, kl = np.arange(1, limit + 1) == lengths[:, None], log_ratio.sum(1, np.float64)
        reward = token_rewards(np.nan_to_num(score), log_ratio, last, 0 if in_loss else coefficient)
        # The score is final at the length limit too, so nothing bootstraps.
        tokens = found | {"reward": reward, "terminated": last | ~valid}
        terms = np.array(list(scores.terms.values()))
        extra = TextReport(
            float(kl.sum()),
            int(lengths.sum()),
            int(np.isin(found["action"][last], stops).sum()),
            int(all_equal(score.reshape(-1, size)).sum()),
            np.array([np.nansum(terms, 1), (~np.isnan(terms)).sum(1)]),
            [self._decode_gap(found | context)],
            self._samples(indices, samples, scores, kl, lengths),
        )
        if config.has_groups:
            context |= {"group": np.array(indices) // size, "unscored": unscored}
        if in_loss:
            tokens["logp_reference"] = reference
            context["reference_kl_coef"] = np.full(len(indices), coefficient, np.float32)
        episodes: list[Episode] = [
            (0, indices[row], scores.total.item(row), lengths.item(row), {})
            for row in np.flatnonzero(~unscored).tolist()
        ]
        return Tracks(
            shards=range(shard, shard + 1),
            reports=[Report(len(indices), episodes, moments_of(reward.sum(1)), extra=extra)],
            steps=tokens,
            truncated=np.zeros_like(valid),
            valid=valid,
            length=limit,
            under_way=np.zeros(len(indices), bool),
            row_steps=limit,
            context=tree_map(lambda array: array[:, None], context),
            seconds_in_env=seconds,
        )

    def _decode_gap(self, rows: Tree) -> float:
        """The most by which a token's log-probability differs between decoding and training.

        Such faults come with length or with padding, so the longest and the shortest row show them.
        Each is read alone: some models treat a row by the length of the batch around it.
        """
        lengths, gaps = rows["prompt_length"] + rows["valid"].sum(1), []
        for row in {int(lengths.argmin()), int(lengths.argmax())}:
            alone = {name: array[row : row + 1] for name, array in rows.items()}
            gaps.append(np.abs(self.backend.training_logp(alone) - alone["logp"]).max())
        return float(max(gaps))

    def _samples(
        self,
        indices: Sequence[int],
        samples: list[Sample],
        scores: Scores,
        kl: np.ndarray,
        lengths: np.ndarray,
    ) -> list[tuple[int, dict[str, Any]]]:
        figures = {"reward": scores.total, **(scores.terms if len(scores.terms) > 1 else {})}
        figures |= ({"kl": kl} if self.config.has_reference else {}) | {"tokens": lengths}
        return [
            (
                index,
                {"prompt": samples[row].prompt.text, "completion": samples[row].completion}
                | {name: figure.item(row) for name, figure in figures.items()},
            )
            for row, index in enumerate(indices)
            if index < self.config.logged_samples
        ]


def token_rewards(
    score: np.ndarray, log_ratio: np.ndarray, last: np.ndarray, coefficient: float
) -> np.ndarray:
    """r[t] = −β·(log π − log π_start)[t], plus the score at the last token. [rows, tokens]."""
    return score[:, None] * last - coefficient * log_ratio.astype(np.float64)


def adapted_scale(scale: float, kl: float, target: float, completions: int) -> float:
    """Raise the coefficient's factor while the KL is above its target, and lower it below."""
    error = min(max(kl / target - 1, -_MAX_ERROR), _MAX_ERROR)
    scale *= math.exp(error * min(completions / _HORIZON, 1))
    return min(max(scale, 1 / _MAX_SCALE), _MAX_SCALE)


def completions_of(shard: int, shards: int, num_envs: int, size: int) -> list[int]:
    """Whole groups are dealt to the shards in turn. A group's completions are consecutive."""
    groups = range(shard, num_envs // size, shards)
    return [group * size + member for group in groups for member in range(size)]


def prompt_index(seed: int, count: int, number: int) -> int:
    """The prompt of the run's group `number`. Each pass over the file has its own order."""
    passes, place = divmod(number, count)
    return int(_order(seed, count, passes)[place])


@lru_cache(maxsize=2)
def _order(seed: int, count: int, passes: int) -> np.ndarray:
    return stream(seed, "prompts", passes).permutation(count)
