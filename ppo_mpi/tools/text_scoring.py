"""Score a text run's model on held-out prompts."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppo_mpi.base.files import BEST_MODEL, CONFIG, MODEL, read_json
from ppo_mpi.base.messages import log
from ppo_mpi.config.files import read_config
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import Config
from ppo_mpi.config.values import read_options
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.parallel.process import compute_threads
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.play import Played
from ppo_mpi.tasks.text import chat, hub
from ppo_mpi.tasks.text.classifier import Classifier
from ppo_mpi.tasks.text.decoding import Decoder, fitted
from ppo_mpi.tasks.text.held_out import HeldOut
from ppo_mpi.tasks.text.model import TextPolicy
from ppo_mpi.tasks.text.prompts import Prompt, read_prompts
from ppo_mpi.tasks.text.rewards import Rewards
from ppo_mpi.tasks.text.saving import SCORING
from ppo_mpi.tasks.text.tokens import check_vocabulary, encode_prompts, stop_tokens


def score_text_run(
    run: Path,
    which: str,
    given: dict[str, Any],
    count: int | None,
    seed: int,
    stochastic: bool,
    world: World,
) -> tuple[list[Played], dict[str, Any]]:
    """Collective. `which` is latest, best or start; `given` options replace the run's."""
    config = world.together(lambda: _config(run, which, given))
    read = world.broadcast(world.on_root(lambda: _read(config, count)))
    assert read
    prompts, config = read[0], chat.dated(config, read[1])
    with ExitStack() as resources:
        resources.enter_context(compute_threads(config.threads))
        rewards = world.together(lambda: Rewards(config, prompts))
        world.together(lambda: resources.enter_context(hub.hushed_libraries(False)))
        held_out, decoder = world.together(lambda: _load(config, prompts, rewards, world))
        answers = held_out.answer(decoder, world, seed, stochastic)
    rows = np.flatnonzero(~np.isnan(answers.scores.total)).tolist()
    if not rows:
        world.together(lambda: _refuse_unscored(config))
    total, means = answers.scores.total, answers.means()
    return [Played(total.item(r), answers.lengths[r], answers.ended[r]) for r in rows], {
        "lm": config.lm,
        "prompts": config.eval_prompts,
        "rewards": {name.removeprefix("reward_"): means[name] for name in rewards.columns},
        "completions": [answers.texts[row] for row in rows],
    }


def _config(run: Path, which: str, given: dict[str, Any]) -> Config:
    """Its `lm` is the model to score."""
    model = run / (BEST_MODEL if which == "best" else MODEL)
    if which != "start" and not model.is_dir():
        remedy = {
            "best": "A run keeps one by its held-out score: train with --eval-prompts.",
            "latest": "Ask a live run for one with: ppo-mpi control RUN checkpoint",
        }
        raise UsageError(f"{run} holds no {model.name}. {remedy[which]}")
    options = read_config(run / CONFIG) | read_options(read_json(run / MODEL / SCORING))
    if "reward" in given:
        options |= {"reward_weights": (), "reward_label": None}
    config = Config(**options | read_options(given))
    if not config.eval_prompts:
        raise UsageError(f"{run} has no eval_prompts. Name a file of prompts with --prompts.")
    rewards = config.reward if isinstance(config.reward, tuple) else [config.reward]
    for reward in filter(is_placeholder, rewards):
        raise UsageError(
            f"This run's reward is {reward}, which cannot be imported by name. "
            "Name it with --reward module:function, or from Python pass reward=..."
        )
    device = config.device if torch.cuda.is_available() else "cpu"
    return replace(config, lm=config.lm if which == "start" else str(model), device=device)


def _read(config: Config, count: int | None) -> tuple[list[Prompt], str]:
    prompts = read_prompts(str(config.eval_prompts), config.prompt_column)
    if count and count > len(prompts):
        log.warning(
            f"{config.eval_prompts} holds only {len(prompts):,} prompts. Each is completed once."
        )
    return prompts[:count], date.today().isoformat()


def _load(
    config: Config, prompts: list[Prompt], rewards: Rewards, world: World
) -> tuple[HeldOut, Decoder]:
    source = "lm", str(config.lm), config.trust_remote_code
    device, tokenizer = pick_device(config.device, world.host_rank), hub.load_tokenizer(*source)
    context = hub.context_length(hub.load_config(*source))
    encoded = encode_prompts(prompts, tokenizer, config, context, world.pulse)
    rewards.load_classifiers(lambda name: Classifier(name, config, device, world.pulse))
    lm = hub.load_model("AutoModelForCausalLM", *source)
    check_vocabulary(prompts, encoded, lm)
    policy = TextPolicy(lm, config.temperature, has_value=False).to(device)
    decoder = Decoder(policy, stop_tokens(tokenizer, lm), config.decode_batch_size, world.pulse)
    return HeldOut(prompts, encoded, tokenizer, rewards, config.max_new_tokens), fitted(decoder)


def _refuse_unscored(config: Config) -> None:
    raise UsageError(
        f"No reward applies to any prompt of {config.eval_prompts}. Name another file."
    )
