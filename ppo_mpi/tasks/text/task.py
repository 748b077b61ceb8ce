"""The text task: a causal language model completes prompts, and a reward scores the text."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.base.files import BEST_MODEL, BEST_POLICY, MODEL, SAMPLES, holds_run
from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import available_bytes, check_fits
from ppo_mpi.config.effects import check_effects
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.config.sharing import shareable
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.nets.user_modules import UserModules
from ppo_mpi.parallel.world import AgreedUsageError, World
from ppo_mpi.tasks.evaluation import Rules, evaluate
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.backend import TextBackend, load_models
from ppo_mpi.tasks.text.collector import TextCollector, adapted_scale
from ppo_mpi.tasks.text.evaluator import SCORING_OPTIONS, TRAINED_ON, TextEvaluator
from ppo_mpi.tasks.text.hub import save_model
from ppo_mpi.tasks.text.model import Decoder
from ppo_mpi.tasks.text.prompts import Prompt, read_prompts
from ppo_mpi.tasks.text.rewards import Rewards
from ppo_mpi.tasks.text.tokens import dated, reads_the_clock, stop_tokens, unread_arguments

# What a rollout holds for each completion token at the peak, and how many float32 arrays as wide
# as the vocabulary a backward pass holds.
_TOKEN_BYTES, _LOGIT_COPIES = 160, 5
# The gap in nats that rounding can explain, at a temperature of 1.
_ROUNDING = {"fp32": 0.02, "bf16": 1.0}


class TextTask:
    why_this_backend = "a language model"

    def __init__(self, config: Config, state: RunState, world: World) -> None:
        self.config, self._state, self._world = replace(config, backend="torch"), state, world
        self._available = available_bytes()
        self._kl_scale = 1.0
        self._samples: list[dict[str, Any]] = []
        # Cheap checks come first: importing transformers takes seconds, and a download minutes.
        _check_options(config)
        prompts, held_out, today = world.from_root(self._read_prompts)
        self._whole_file = _digest_of_texts(prompts)
        prompts, held_out, self._trained_on = _apart(config, prompts, held_out)
        config = dated(self.config, today)
        self._rewards = Rewards(config, prompts)
        self.score_names: Sequence[str] = ["return", *self._rewards.columns]
        self._held_out_rewards = self._rewards.on(held_out or prompts)
        with ExitStack() as resources:
            resources.enter_context(hub.hushed_libraries(world.is_root and not config.quiet))
            self._build(config, prompts, held_out)
            self._resources = resources.pop_all()

    def _read_prompts(self) -> tuple[list[Prompt], list[Prompt], str]:
        """Those to train on, those held out, and today's date."""
        config = self.config
        _check_no_model_is_overwritten(config)
        paths = config.prompts, config.eval_prompts
        prompts, held_out = (read_prompts(path, config) if path else [] for path in paths)
        return prompts, held_out, date.today().isoformat()

    def _build(self, config: Config, prompts: list[Prompt], held_out: list[Prompt]) -> None:
        state, world, pulse, count = self._state, self._world, self._world.pulse, len(prompts)
        device = pick_device(config.device, world.host_rank)
        lm, tokenizer, encoded = load_models(
            config, prompts + held_out, self._rewards, device, pulse
        )
        prompts, held_out = encoded[:count], encoded[count:]
        self._longest_prompt = max(len(prompt.tokens) for prompt in encoded)
        self._digests, self._held_out_digest = _digests(prompts), _digests(held_out)["rows"]
        self._note_templates(config, tokenizer.chat_template)
        if state.iteration == 0:
            _check_positions(config, lm.config, encoded)
        self._check_weights_fit(lm.num_parameters())
        self._backend = backend = TextBackend(lm, stop_tokens(tokenizer, lm), config, device, pulse)
        self.policies = {"": PolicyState(backend, user_modules=UserModules.of(config))}
        self.check_memory(state.plan)
        for text in backend.optimizer.notices if backend.optimizer and not state.iteration else []:
            log.warning(text)
        _note_slow_decoding(config, backend.decoder)

        shards = world.shards_of(config.shards)
        collector = TextCollector(
            shards, config, state, backend, prompts, tokenizer, self._rewards, self._kl_coefficient
        )
        self.collectors = [collector]
        rules = Rules(len(held_out), config.seed, config.max_new_tokens)
        self._evaluator = TextEvaluator(
            config, rules, backend.decoder, tokenizer, held_out, self._held_out_rewards
        )
        scoring = {name: getattr(self.config, name) for name in SCORING_OPTIONS}
        scoring = shareable(storable(scoring)) | {TRAINED_ON: self._trained_on}
        is_adapted = hub.Source("lm", str(config.lm)).holds_adapter
        self._export = hub.Export(backend.module.lm, tokenizer, is_adapted, scoring)
        how = f"LoRA rank {config.lora_rank}" if config.lora_rank else "all weights"
        self.title = f"{config.lm} ({how}, {count:,} prompts)"

    def _note_templates(self, with_date: Config, own: object) -> None:
        of_rewards = [classifier.template for classifier in self._rewards.classifiers.values()]
        is_dated = any(map(reads_the_clock, [self.config.chat_template and own, *of_rewards]))
        unread = ", ".join(map(repr, unread_arguments(own, self.config)))
        check_effects(
            self.config,
            template_date=("a chat template that prints one", is_dated),
            chat_template_kwargs=(f"a chat template that reads {unread}", not unread),
        )
        if is_dated:
            self.config = with_date

    def check_memory(self, plan: Config) -> None:
        config, ranks = self.config, self._world.host_size
        row = _TOKEN_BYTES * config.max_new_tokens + 16 * self._longest_prompt
        check_fits(
            f"The rollout (num_envs={plan.num_envs} × max_new_tokens={config.max_new_tokens})",
            row * plan.num_envs * ranks / self._world.size,
            self._available,
            "Lower either, or use more hosts.",
        )
        rows = min(config.micro_batch_size, -(-plan.batch_size // config.shards))
        logits = rows * config.max_new_tokens * self._backend.module.vocabulary
        check_fits(
            f"A micro-batch ({rows} completions × max_new_tokens={config.max_new_tokens})",
            4 * _LOGIT_COPIES * logits * ranks * (config.device == "cpu"),
            self._available,
            "Lower --micro-batch-size.",
        )

    def begin(self) -> None:
        self._check_same_start(self._world.broadcast(self._backend.start_checksum), "rank 0 loaded")

    def end_iteration(self, report: Report) -> dict[str, Any]:
        config, count, extra = self.config, report.env_steps, report.extra
        kl, (sums, counts) = extra.kl / count, extra.terms.tolist()
        means = [total / n if n else None for total, n in zip(sums, counts, strict=True)]
        columns: dict[str, Any] = dict(zip(self._rewards.columns, means, strict=True))
        if config.has_reference:
            columns |= {"reference_kl": kl, "reference_kl_coef": self._kl_coefficient()}
        columns |= {"tokens": extra.tokens, "ended_fraction": extra.ended / count}
        columns["decode_gap"] = max(extra.decode_gaps)
        if config.has_groups:
            columns["equal_groups_fraction"] = extra.equal_groups * config.group_size / count
        _warn_of_iteration(config, columns)
        if target := self.config.reference_kl_target:
            self._kl_scale = adapted_scale(self._kl_scale, kl, target, count)
        self._samples = [row for _, row in sorted(extra.samples)]
        return columns

    def diagnose(self, report: Report, figures: dict[str, Any]) -> None:
        """`end_iteration` has warned of rewards that teach nothing."""

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        return [(SAMPLES, {"iteration": self._state.iteration} | row) for row in self._samples]

    def stored_policy(self) -> StoredPolicy:
        moments = self.policies[""].observations, self.policies[""].returns
        return StoredPolicy(self._backend.tensors(), {"lm": self.config.lm}, *moments)

    def state_dict(self) -> dict[str, Any]:
        return {
            "kl_scale": self._kl_scale,
            **self._digests,
            "held_out": self._held_out_digest,
            "start": self._backend.start_checksum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_same_start(state["start"], "this run started from")
        self._kl_scale = state["kl_scale"] if self.config.reference_kl_target else 1.0
        held_out = state.get("held_out", self._held_out_digest)
        if held_out != self._held_out_digest and self._state.best_return is not None:
            self._state.best_return = -np.inf  # scores on other prompts do not compare
        if state.get("prompts") == self._whole_file != self._digests["prompts"]:
            raise AgreedUsageError(
                f"This run has trained on all the prompts of {self.config.eval_prompts}, so none "
                "is held out. Pass other --eval-prompts."
            )
        if any(state.get(name, digest) != digest for name, digest in self._digests.items()):
            log.warning(
                f"The prompts in {self.config.prompts} have changed since the checkpoint. "
                "The run goes on with the new ones, so this resume is not exact."
            )

    def close(self) -> None:
        self._resources.close()

    def write_policy(self, policy: StoredPolicy, file: Path) -> None:
        weights = {name.removeprefix("lm."): array for name, array in policy.tensors.items()}
        model = file.with_name(BEST_MODEL if file.name == BEST_POLICY else MODEL)
        save_model(self._export, weights, model)
        self._world.pulse.beats += 1
        policy.write(file)

    def evaluate(self) -> dict[str, float | None]:
        with self._backend.autocast():
            return self._evaluator.means(evaluate(self._evaluator, self._world))

    def _kl_coefficient(self) -> float:
        return self.config.reference_kl_coef * self._kl_scale

    def _check_same_start(self, checksum: int, whose: str) -> None:
        if not self._world.reduce(checksum == self._backend.start_checksum, all):
            raise AgreedUsageError(
                f"lm={self.config.lm!r} holds other weights than {whose}. Put the same model "
                "there, on every host, or start a new run."
            )

    def _check_weights_fit(self, weights: int) -> None:
        config, world = self.config, self._world
        # The model and its reference, a gradient and two spares, Adam's moments, and the sums.
        copies = 7 + config.has_reference + config.shards / world.size + config.staleness
        copies = 1 if config.lora_rank else copies + bool(config.eval_every)
        check_fits(
            f"lm={config.lm!r} ({weights:,} weights, on {world.host_size} ranks)",
            4 * weights * (copies * world.host_size + 1) * (config.device == "cpu"),
            self._available,
            "Pass --lora-rank 8, start fewer ranks on each host, or take a smaller model.",
        )


def _digests(prompts: Sequence[Prompt]) -> dict[str, str]:
    """Of the prompts alone, which older checkpoints hold too, and of their columns and tokens."""
    rows = ((prompt.columns, prompt.tokens.tolist()) for prompt in prompts)
    return {"prompts": _digest_of_texts(prompts), "rows": _digest(rows)}


def _digest_of_texts(prompts: Sequence[Prompt]) -> str:
    return _digest((prompt.text, prompt.messages) for prompt in prompts)


def _digest(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(ascii(item).encode())
    return digest.hexdigest()


def _check_options(config: Config) -> None:
    if not config.prompts:
        raise UsageError("lm needs prompts. Pass --prompts with a text, JSON, CSV or Parquet file.")
    if not config.reward:
        raise UsageError("lm needs a reward. Pass --reward with module:function or a classifier.")
    if config.eval_every and not config.eval_prompts:
        raise UsageError("With lm, eval_every needs held-out prompts. Pass --eval-prompts.")
    if config.backend == "fused":
        raise UsageError("backend=fused cannot be combined with lm. Use --backend torch.")
    if config.reference_kl_target and not config.reference_kl_coef:
        raise UsageError("reference_kl_target cannot adapt a reference_kl_coef of 0. Raise that.")


def _check_no_model_is_overwritten(config: Config) -> None:
    out = config.out or config.resume
    for name in MODEL, BEST_MODEL:
        if out and Path(out, name).exists() and not holds_run(Path(out)):
            raise UsageError(
                f"{out} already holds {name}, which a new run would overwrite. Pass another --out."
            )


def _apart(
    config: Config, prompts: list[Prompt], held_out: list[Prompt]
) -> tuple[list[Prompt], list[Prompt], list[str]]:
    """A prompt of both files is not scored, or, if that would leave none, not trained on.

    Returns those to train on, those to score, and the digests of those that are not scored.
    """
    both = {p.digest for p in held_out} & {p.digest for p in prompts} if held_out else set()
    if not both:
        return prompts, held_out, []
    if config.text_rules == 1:
        log.warning(f"{len(both):,} prompts of {config.eval_prompts} are trained on, and scored.")
        return prompts, held_out, []
    trained, scored = ([p for p in own if p.digest not in both] for own in (prompts, held_out))
    if scored:
        count = len(held_out) - len(scored)
        log.info(f"{count:,} prompts of {config.eval_prompts} are trained on, and so not scored.")
        return prompts, scored, sorted(both)
    if not trained:
        raise UsageError(
            f"{config.eval_prompts} holds the same prompts as {config.prompts}, so none is held "
            "out. Pass other --eval-prompts."
        )
    log.info(f"The {len(both):,} prompts of {config.eval_prompts} are left out of the training.")
    return trained, held_out, []


def _check_positions(config: Config, model_config: Any, prompts: Sequence[Prompt]) -> None:
    """Past its first context, LongRoPE encodes all positions anew, but not those in a cache."""
    rope = getattr(model_config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limit, lengths = rope["original_max_position_embeddings"], [len(p.tokens) for p in prompts]
        if min(lengths) <= limit < max(lengths) + config.max_new_tokens - 1:
            raise UsageError(
                f"lm={config.lm!r} reads a text otherwise once it passes {limit} tokens "
                "(original_max_position_embeddings), so training would not see what was sampled. "
                "Shorten the prompts, or lower --max-new-tokens."
            )


def _note_slow_decoding(config: Config, decoder: Decoder) -> None:
    if not decoder.cached:
        log.info("This model has no usable key-value cache, so decoding is slower.")
    if not decoder.padded:
        log.info("Padding changes this model's output, so only equal lengths share a batch.")
    if config.has_groups and not decoder.policy.shares_prompts:
        log.info("This model reads a group's prompt again for each completion, which is slower.")


def _warn_of_iteration(config: Config, row: dict[str, float]) -> None:
    if row["decode_gap"] * min(config.temperature, 1) > _ROUNDING[config.precision]:
        log.warning(
            "Decoding and training give the same tokens different probabilities; decode_gap logs "
            "by how much. The ratio is taken against those of decoding, so more of it is clipped. "
            "Shorten the prompts, or lower --max-new-tokens."
        )
    if row.get("equal_groups_fraction") == 1:
        log.warning(
            "An iteration had nothing to learn from: within each group, all rewards were equal. "
            "If equal_groups_fraction stays at 1, give partial credit, use easier or harder "
            "prompts, or raise --group-size or --temperature."
        )
