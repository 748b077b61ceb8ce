"""Score a model on prompts that it does not train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.streams import derived_seed, stream
from ppo_mpi.minibatch import even_sizes
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.text.decoding import Decoder
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.rewards import Rewards, Scores, mean_where_scored
from ppo_mpi.tasks.text.tokens import completion_texts

# Prompts are dealt to the ranks in parts of at most this many, which no rank count changes.
_PART = 32
# What a model's score depends on. They are stored with it, since a resume can change them.
SCORING_OPTIONS = (
    *("eval_prompts", "prompt_column", "reward", "reward_weights", "reward_label"),
    *("max_new_tokens", "template_date"),
)


class Answers(NamedTuple):
    """An entry for each prompt, in the file's order."""

    texts: list[str]
    lengths: list[int]
    # Whether it ended before the limit.
    ended: list[bool]
    scores: Scores

    def means(self) -> dict[str, float | None]:
        terms = {name: mean_where_scored(term) for name, term in self.scores.terms.items()}
        return {"return": mean_where_scored(self.scores.total), **terms}


@dataclass(frozen=True)
class HeldOut:
    prompts: Sequence[Prompt]
    encoded: Sequence[np.ndarray]
    tokenizer: Any
    rewards: Rewards
    max_new_tokens: int

    def answer(self, decoder: Decoder, world: World, seed: int, sample: bool = False) -> Answers:
        """Collective. Each prompt is completed once, by the likeliest tokens unless `sample`."""
        count = len(self.prompts)
        edges = np.cumsum([0, *even_sizes(count, -(-count // _PART))]).tolist()
        own = [
            self._part(decoder, range(edges[part], edges[part + 1]), seed, sample)
            for part in world.shards_of(len(edges) - 1)
        ]
        texts, lengths, ended, scores = zip(*world.allgather_shards(own), strict=True)
        terms = {n: np.concatenate([s.terms[n] for s in scores]) for n in self.rewards.columns}
        return Answers(
            [text for part in texts for text in part],
            np.concatenate(lengths).tolist(),
            np.concatenate(ended).tolist(),
            Scores(np.concatenate([part.total for part in scores]), terms),
        )

    def _part(self, decoder: Decoder, rows: range, seed: int, sample: bool) -> Answers:
        encoded, limit = [self.encoded[row] for row in rows], self.max_new_tokens
        noise = 1 - stream(seed, "held out", rows.start).random((len(rows), limit), np.float32)
        found = decoder.decode(encoded, limit, noise if sample else None)
        texts = completion_texts(self.tokenizer, encoded, found.action, found.valid)
        key = derived_seed(seed, "held-out reward", rows.start)
        scores = self.rewards([self.prompts[row] for row in rows], texts, key)
        ended = (np.isin(found.action, decoder.stops) & found.valid).any(1)
        return Answers(texts, found.valid.sum(1).tolist(), ended.tolist(), scores)
