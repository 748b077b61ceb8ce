"""Evaluate a language model on prompts that it does not train on. An episode is a completion."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import date
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ppo_mpi.base.files import BEST_MODEL, CONFIG, MODEL, read_json
from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import derived_seed, stream
from ppo_mpi.config.files import read_config
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import Config
from ppo_mpi.config.sharing import revealed
from ppo_mpi.config.trust import Origin, code_of_models
from ppo_mpi.config.values import read_options
from ppo_mpi.errors import UsageError
from ppo_mpi.minibatch import even_sizes
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.parallel.process import compute_threads
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.evaluation import Result, Rules
from ppo_mpi.tasks.text.backend import load_models
from ppo_mpi.tasks.text.hub import SCORING, hushed_libraries
from ppo_mpi.tasks.text.model import Decoder, TextPolicy, fitted
from ppo_mpi.tasks.text.prompts import Prompt, read_prompts
from ppo_mpi.tasks.text.rewards import Rewards
from ppo_mpi.tasks.text.tokens import dated, decoded, stop_tokens

_LARGEST_BATCH = 32
_NAMING_CODE = ("lm", "reward", "trust_remote_code")
# What a model's score depends on. They are stored with it, since a resume can change them.
SCORING_OPTIONS = (
    *("eval_prompts", "prompt_column", "reward", "reward_weights", "reward_label"),
    *("max_new_tokens", "template_date", "prompt_format"),
)
# Beside those: the digests of the held-out prompts that were trained on, and so are not scored.
TRAINED_ON = "trained_on"


class Answer(NamedTuple):
    text: str
    # By column; NaN where that reward does not apply.
    terms: dict[str, float]


@dataclass(frozen=True)
class TextEvaluator:
    """Completes each prompt once. One that no reward applies to has no result."""

    config: Config
    rules: Rules
    decoder: Decoder
    tokenizer: Any
    prompts: Sequence[Prompt]
    rewards: Rewards

    def batches(self) -> Sequence[range]:
        count = self.rules.episodes
        sizes = even_sizes(count, -(-count // _LARGEST_BATCH))
        return [range(*edges) for edges in pairwise(accumulate(sizes, initial=0))]

    def play(self, batch: range) -> list[Result]:
        seed, limit = self.rules.seed, self.rules.max_steps
        prompts = self.prompts[batch.start : batch.stop]
        encoded = [prompt.tokens for prompt in prompts]
        noise = 1 - stream(seed, "held out", batch.start).random((len(batch), limit), np.float32)
        found = self.decoder.decode(encoded, limit, noise if self.rules.stochastic else None)
        samples = decoded(self.tokenizer, self.decoder.stops, self.config, prompts, found._asdict())
        key = derived_seed(seed, "held-out reward", batch.start)
        totals, terms = self.rewards(samples, key)
        lengths = found.valid.sum(1)
        ended = (np.isin(found.action, self.decoder.stops) & found.valid).any(1)
        results = []
        for at in np.flatnonzero(~np.isnan(totals)).tolist():
            own = {column: term.item(at) for column, term in terms.items()}
            answer = Answer(samples[at].completion, own)
            results.append(Result(totals.item(at), lengths.item(at), ended.item(at), answer))
        return results

    def means(self, results: list[Result]) -> dict[str, float | None]:
        """Of the return, and of each reward where it applied."""
        terms = {c: [result.details.terms[c] for result in results] for c in self.rewards.columns}
        means = {}
        for name, values in {"return": [result.total for result in results], **terms}.items():
            scored = [value for value in values if not np.isnan(value)]
            means[name] = float(np.mean(scored)) if scored else None
        return means

    def figures(self, results: list[Result]) -> dict[str, Any]:
        path, means = self.config.eval_prompts, self.means(results)
        if not results:
            raise UsageError(f"No reward applies to any prompt of {path}. Name another file.")
        return {
            "lm": self.config.lm,
            "prompts": path,
            "rewards": {name.removeprefix("reward_"): means[name] for name in self.rewards.columns},
            "completions": [result.details.text for result in results],
        }


@contextmanager
def stored_text_evaluator(
    run: Path,
    which: str,
    given: dict[str, Any],
    count: int | None,
    rules: Rules,
    world: World,
    trust: bool,
) -> Iterator[TextEvaluator]:
    """Collective. `which` is latest, best or start; `given` options replace the run's.

    The episodes are the first `count` prompts, or all, and each has at most max_new_tokens steps.
    """
    config = world.together(lambda: _config(run, which, given, trust))
    prompts, today = world.from_root(lambda: _read(run, config, "eval_prompts" in given, count))
    config = dated(config, today)
    rules = rules._replace(episodes=len(prompts), max_steps=config.max_new_tokens)
    with compute_threads(config.threads), ExitStack() as resources:

        def load() -> TextEvaluator:
            rewards, device = Rewards(config, prompts), pick_device(config.device, world.host_rank)
            resources.enter_context(hushed_libraries(False))
            lm, tokenizer, encoded = load_models(config, prompts, rewards, device, world.pulse)
            policy = TextPolicy(lm, config.temperature, has_value=False).to(device)
            stops = stop_tokens(tokenizer, lm)
            decoder = fitted(Decoder(policy, stops, config.decode_batch_size, world.pulse))
            return TextEvaluator(config, rules, decoder, tokenizer, encoded, rewards)

        yield world.together(load)


def _config(run: Path, which: str, given: dict[str, Any], trust: bool) -> Config:
    """Its `lm` is the model to score."""
    model = run / (BEST_MODEL if which == "best" else MODEL)
    if which != "start" and not model.is_dir():
        remedy = {
            "best": "A run keeps one by its held-out score: train with --eval-prompts.",
            "latest": "Ask a live run for one with: ppo-mpi control RUN checkpoint",
        }
        raise UsageError(f"{run} holds no {model.name}. {remedy[which]}")
    scoring = {k: v for k, v in read_json(run / MODEL / SCORING).items() if k != TRAINED_ON}
    options = revealed(read_config(run / CONFIG) | read_options(scoring))
    Origin.of(run, trust).check(
        {name: options.get(name) for name in _NAMING_CODE}, given, files=code_of_models(run)
    )
    if "reward" in given:
        options |= {"reward_weights": (), "reward_label": None}
    config = Config(**options | read_options(given))
    if not config.eval_prompts:
        raise UsageError(f"{run} has no eval_prompts. Name a file of prompts with --prompts.")
    rewards = config.reward if isinstance(config.reward, tuple) else [config.reward]
    for reward in filter(is_placeholder, rewards):
        raise UsageError(
            f"This run's reward is {reward}, which cannot be imported by name. "
            "Name it with --reward module:function."
        )
    device = config.device if torch.cuda.is_available() else "cpu"
    return replace(config, lm=config.lm if which == "start" else str(model), device=device)


def _read(run: Path, config: Config, is_named: bool, count: int | None) -> tuple[list[Prompt], str]:
    """A file that the caller names is scored whole. The run's own is scored as in the run."""
    prompts = read_prompts(str(config.eval_prompts), config)
    if not is_named:
        trained_on = set(read_json(run / MODEL / SCORING).get(TRAINED_ON, ()))
        prompts = [prompt for prompt in prompts if prompt.digest not in trained_on]
    if count and count > len(prompts):
        log.info(
            f"{config.eval_prompts} holds only {len(prompts):,} prompts. Each is completed once."
        )
    return prompts[:count], date.today().isoformat()
