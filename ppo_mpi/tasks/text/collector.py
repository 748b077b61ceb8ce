"""One shard's rollout of text: decode, score, and lay the tokens out as steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import add
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mpi.backends.autograd import seeded
from ppo_mpi.config import Config
from ppo_mpi.envs import purity
from ppo_mpi.envs.group import Call
from ppo_mpi.errors import UsageError
from ppo_mpi.functional.moments import moments_of
from ppo_mpi.functional.streams import derived_seed, stream
from ppo_mpi.metrics.episodes import Episode
from ppo_mpi.state import RunState
from ppo_mpi.tasks.rollout import Report, Rollout
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.penalty import token_rewards
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.rewards import Reward
from ppo_mpi.tasks.text.tokens import completion_text, right_padded


@dataclass(frozen=True)
class TextReport:
    """Sums over a shard's completions, and those of them that are logged, by environment."""

    kl: float
    tokens: int
    ended: int
    samples: list[tuple[int, dict[str, Any]]]

    def __add__(self, other: "TextReport") -> "TextReport":
        return TextReport(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class TextCollector:
    """It has no state: a completion's prompt and noise follow from its number in the run."""

    config: Config
    state: RunState
    backend: TextBackend
    prompts: Sequence[Prompt]
    encoded: Sequence[np.ndarray]
    tokenizer: Any
    reward: Reward
    kl_coefficient: Callable[[], float]
    warn: Callable[[str], None]

    def collect(self, indices: Sequence[int], steps: int) -> Rollout:
        config, backend, limit = self.config, self.backend, self.config.max_new_tokens
        numbers = [self.state.env_steps + index for index in indices]
        picked = [prompt_index(config.seed, len(self.prompts), number) for number in numbers]
        prompts, encoded = [self.prompts[i] for i in picked], [self.encoded[i] for i in picked]
        noise = [1 - stream(config.seed, "tokens", n).random(limit, np.float32) for n in numbers]
        found = backend.decode(encoded, np.stack(noise))
        context = right_padded(encoded)
        log_ratio = found.logp - backend.reference_logp(found._asdict() | context)

        lengths = found.valid.sum(1)
        texts = [
            completion_text(self.tokenizer, prompt, action[:length])
            for prompt, action, length in zip(encoded, found.action, lengths, strict=True)
        ]
        start = perf_counter()
        score = self._score(prompts, texts, numbers[0])
        seconds = perf_counter() - start

        bound, last = config.clip_reward or np.inf, np.arange(1, limit + 1) == lengths[:, None]
        reward = token_rewards(score.clip(-bound, bound), log_ratio, last, self.kl_coefficient())
        # The score is final at the length limit too, so nothing bootstraps.
        over = last | ~found.valid
        tokens = found._asdict() | {
            "reward": reward,
            "next_value": np.roll(found.value, -1, axis=1) * ~over,
            "terminated": over,
            "done": last,
            "cut": over,
            "first": np.tile(np.arange(limit) == 0, (len(indices), 1)),
        }

        kl = log_ratio.sum(1, np.float64)
        episodes: list[Episode] = [
            (0, index, score.item(row), lengths.item(row), {}) for row, index in enumerate(indices)
        ]
        samples = [
            (index, {"prompt": prompts[row].text, "completion": texts[row]})
            for row, index in enumerate(indices)
            if index < config.logged_samples
        ]
        for row, (_, sample) in enumerate(samples):
            sample |= {"reward": score.item(row), "kl": kl.item(row), "tokens": lengths.item(row)}
        ended = np.isin(found.action[last], backend.decoder.stops).sum()
        extra = TextReport(float(kl.sum()), int(lengths.sum()), int(ended), samples)
        report = Report(len(indices), episodes, moments_of(reward.sum(1)), extra=extra)
        flat = {name: array.reshape(-1) for name, array in tokens.items()}
        return Rollout(flat, report, (len(indices), limit), limit, context, seconds_in_env=seconds)

    def call(self, call: Call) -> None:
        raise UsageError("With lm there are no environments to call. Leave out call_envs.")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _score(self, prompts: list[Prompt], texts: list[str], number: int) -> np.ndarray:
        generators = purity.global_generators()
        with seeded(derived_seed(self.config.seed, "reward", number)):
            score = self.reward(prompts, texts)
        for name in purity.generators_used_since(generators):
            self.warn(
                f"The reward function draws from the global generator of {name}, so results depend "
                "on the rank count and a resume is not exact. Seed a generator from the text."
            )
        return score


def prompt_index(seed: int, count: int, number: int) -> int:
    """The prompt of the run's completion `number`. Each pass over the file has its own order."""
    passes, place = divmod(number, count)
    return int(_order(seed, count, passes)[place])


@lru_cache(maxsize=2)
def _order(seed: int, count: int, passes: int) -> np.ndarray:
    return stream(seed, "prompts", passes).permutation(count)
