"""One shard's rollout of text: decode, score, and lay the tokens out as steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import add
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.base.moments import moments_of
from ppo_mpi.base.streams import derived_seed, stream
from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.advantages import all_equal
from ppo_mpi.learn.rollout import Report, Rollout
from ppo_mpi.learn.state import Call, Episode, RunState
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.penalty import token_rewards
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.rewards import Rewards, Scores
from ppo_mpi.tasks.text.tokens import completion_texts, right_padded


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
    encoded: Sequence[np.ndarray]
    tokenizer: Any
    rewards: Rewards
    kl_coefficient: Callable[[], float]

    def collect(self, num_envs: int, steps: int) -> list[Rollout]:
        shards, size = self.config.shards, self.config.completions_a_prompt
        return [self._rollout(completions_of(s, shards, num_envs, size)) for s in self.shards]

    def call(self, call: Call) -> None:
        raise UsageError("With lm there are no environments to call. Leave out call_envs.")

    def state_dicts(self) -> list[dict[str, Any]]:
        return [{} for _ in self.shards]

    def load_state_dicts(self, states: Sequence[dict[str, Any]]) -> None:
        pass

    def _rollout(self, indices: list[int]) -> Rollout:
        config, backend, limit = self.config, self.backend, self.config.max_new_tokens
        size = config.completions_a_prompt
        numbers = [self.state.env_steps + index for index in indices]
        picked = [prompt_index(config.seed, len(self.prompts), n // size) for n in numbers]
        prompts, encoded = [self.prompts[i] for i in picked], [self.encoded[i] for i in picked]
        noise = [1 - stream(config.seed, "tokens", n).random(limit, np.float32) for n in numbers]
        found, context = backend.decode(encoded, np.stack(noise))._asdict(), right_padded(encoded)
        reference = backend.reference_logp(found | context) if config.has_reference else None
        log_ratio = found["logp"] - (found["logp"] if reference is None else reference)

        texts = completion_texts(self.tokenizer, encoded, found["action"], found["valid"])
        start = perf_counter()
        scores = self.rewards(prompts, texts, derived_seed(config.seed, "reward", numbers[0]))
        seconds = perf_counter() - start

        bound, unscored = config.clip_reward or np.inf, np.isnan(scores.total)
        score, coefficient = scores.total.clip(-bound, bound), self.kl_coefficient()
        # With grpo the KL is a term of the loss, and not of the reward.
        in_loss = config.algo == "grpo" and reference is not None
        tokens = _as_steps(found, np.nan_to_num(score), log_ratio, 0 if in_loss else coefficient)
        kl, lengths = log_ratio.sum(1, np.float64), found["valid"].sum(1)
        terms = np.array(list(scores.terms.values()))
        extra = TextReport(
            float(kl.sum()),
            int(lengths.sum()),
            int(np.isin(found["action"][tokens["done"]], backend.decoder.stops).sum()),
            int(all_equal(score.reshape(-1, size)).sum()),
            np.array([np.nansum(terms, 1), (~np.isnan(terms)).sum(1)]),
            [self._decode_gap(found | context)],
            self._samples(indices, prompts, texts, scores, kl, lengths),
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
        report = Report(len(indices), episodes, moments_of(tokens["reward"].sum(1)), extra=extra)
        flat = {name: array.reshape(-1) for name, array in tokens.items()}
        return Rollout(flat, report, (len(indices), limit), limit, context, seconds_in_env=seconds)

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
        prompts: list[Prompt],
        texts: list[str],
        scores: Scores,
        kl: np.ndarray,
        lengths: np.ndarray,
    ) -> list[tuple[int, dict[str, Any]]]:
        figures = {"reward": scores.total, **(scores.terms if len(scores.terms) > 1 else {})}
        figures |= ({"kl": kl} if self.config.has_reference else {}) | {"tokens": lengths}
        return [
            (
                index,
                {"prompt": prompts[row].text, "completion": texts[row]}
                | {name: figure.item(row) for name, figure in figures.items()},
            )
            for row, index in enumerate(indices)
            if index < self.config.logged_samples
        ]


def _as_steps(found: Tree, score: np.ndarray, log_ratio: np.ndarray, coefficient: float) -> Tree:
    """Each token as a step, [completions, tokens]."""
    valid = found["valid"]
    places = np.broadcast_to(np.arange(valid.shape[1]), valid.shape)
    last = places + 1 == valid.sum(1, keepdims=True)
    # The score is final at the length limit too, so nothing bootstraps.
    over = last | ~valid
    return found | {
        "reward": token_rewards(score, log_ratio, last, coefficient),
        "next_value": np.roll(found["value"], -1, axis=1) * ~over,
        "terminated": over,
        "done": last,
        "cut": over,
        "first": places == 0,
    }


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
