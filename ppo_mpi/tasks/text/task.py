"""The text task: a causal language model completes prompts, and a reward scores the text."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.base.files import BEST_MODEL, BEST_POLICY, MODEL, SAMPLES
from ppo_mpi.base.messages import log
from ppo_mpi.base.ram import available_bytes, check_fits
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.rollout import Report
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.devices import pick_device
from ppo_mpi.nets.user_modules import UserModules
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.text import chat, checks, hub
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.classifier import Classifier
from ppo_mpi.tasks.text.collector import TextCollector
from ppo_mpi.tasks.text.held_out import SCORING_OPTIONS, HeldOut
from ppo_mpi.tasks.text.penalty import adapted_scale
from ppo_mpi.tasks.text.prompts import Prompt, read_prompts
from ppo_mpi.tasks.text.rewards import Rewards
from ppo_mpi.tasks.text.saving import Export, save_model
from ppo_mpi.tasks.text.tokens import check_vocabulary, encode_prompts, stop_tokens

# What a rollout holds for each completion token at the peak, and how many float32 arrays as wide
# as the vocabulary a backward pass holds.
_TOKEN_BYTES, _LOGIT_COPIES = 160, 5


class TextTask:
    why_this_backend = "a language model"

    def __init__(self, config: Config, state: RunState, world: World) -> None:
        self.config, self._state, self._world = replace(config, backend="torch"), state, world
        self._available = available_bytes()
        self._kl_scale = 1.0
        self._samples: list[dict[str, Any]] = []
        # Cheap checks come first: importing transformers takes seconds, and a download minutes.
        checks.check_options(config)
        read = world.broadcast(world.on_root(self._read_prompts))
        assert read
        prompts, held_out, today = read
        config = chat.dated(self.config, today)
        self._rewards = Rewards(config, prompts)
        self.score_names: Sequence[str] = ["return", *self._rewards.columns]
        self._held_out_rewards = self._rewards.on(held_out)
        with ExitStack() as resources:
            resources.enter_context(hub.hushed_libraries(world.is_root and not config.quiet))
            self._build(config, prompts, held_out)
            self._resources = resources.pop_all()

    def _read_prompts(self) -> tuple[list[Prompt], list[Prompt], str]:
        """Those to train on, those held out, and today's date."""
        config = self.config
        checks.check_no_model_is_overwritten(config)
        prompts, held_out = (
            read_prompts(path, config.prompt_column) if path else []
            for path in (config.prompts, config.eval_prompts)
        )
        for text in checks.held_out_warnings(config, prompts, held_out):
            log.warning(text)
        return prompts, held_out, date.today().isoformat()

    def _build(self, config: Config, prompts: list[Prompt], held_out: list[Prompt]) -> None:
        world, pulse, count = self._world, self._world.pulse, len(prompts)
        device = pick_device(config.device, world.host_rank)
        source = "lm", str(config.lm), config.trust_remote_code
        context = hub.context_length(hub.load_config(*source))
        tokenizer = hub.load_tokenizer(*source)
        encoded = encode_prompts(prompts + held_out, tokenizer, config, context, pulse)
        self._longest_prompt = max(map(len, encoded))
        self._digests = _digests(prompts, encoded[:count])
        self._held_out_digest = _digests(held_out, encoded[count:])["rows"]
        judges = self._rewards.load_classifiers(lambda n: Classifier(n, config, device, pulse))
        self._note_templates(config, tokenizer.chat_template, [j.template for j in judges])
        lm = hub.load_model("AutoModelForCausalLM", *source)
        pulse.beats += 1
        self._weights = lm.num_parameters()
        self._check_weights_fit()
        check_vocabulary(prompts + held_out, encoded, lm)
        self._backend = TextBackend(lm, stop_tokens(tokenizer, lm), config, device, pulse)
        self.policy = PolicyState(self._backend, user_modules=UserModules.of(config))
        self.policies = {"": self.policy}
        self.check_memory(self._state.plan)
        notices = self._backend.notices if self._state.iteration == 0 else []
        for text in *notices, *checks.decoder_warnings(config, self._backend.decoder):
            log.warning(text)

        shards = world.shards_of(config.shards)
        collector = TextCollector(
            *(shards, config, self._state, self._backend, prompts, encoded[:count], tokenizer),
            *(self._rewards, self._kl_coefficient),
        )
        self.collectors = [collector]
        self._held_out = HeldOut(
            held_out, encoded[count:], tokenizer, self._held_out_rewards, config.max_new_tokens
        )
        self._export = Export(
            *(self._backend.module.lm, tokenizer, bool(config.lora_rank)),
            writes_adapters=not hub.adapter_base(*source[:2]),
            scoring=storable({name: getattr(self.config, name) for name in SCORING_OPTIONS}),
        )
        how = f"LoRA rank {config.lora_rank}" if config.lora_rank else "all weights"
        self.title = f"{config.lm} ({how}, {count:,} prompts)"

    def _note_templates(self, dated: Config, own: object, of_rewards: list[object]) -> None:
        if any(map(chat.reads_the_clock, [dated.chat_template and own, *of_rewards])):
            self.config = dated
        elif self.config.template_date:
            log.warning("template_date has no effect: no chat template here asks for the date.")
        for name in chat.unread_arguments(own, dated) if dated.chat_template else ():
            log.warning(f"chat_template_kwargs: the template does not read {name!r}. Check it.")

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
        for text in checks.iteration_warnings(config, columns):
            log.warning(text)
        if target := self.config.reference_kl_target:
            self._kl_scale = adapted_scale(self._kl_scale, kl, target, count)
        samples = dict(extra.samples)
        self._samples = [samples[index] for index in sorted(samples)]
        return columns

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        return [(SAMPLES, {"iteration": self._state.iteration} | row) for row in self._samples]

    def stored_policy(self) -> StoredPolicy:
        moments = self.policy.observations, self.policy.returns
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
        decoder = self._backend.decoder
        with self._backend.autocast():
            return self._held_out.answer(decoder, self._world, self.config.seed).means()

    def _kl_coefficient(self) -> float:
        return self.config.reference_kl_coef * self._kl_scale

    def _check_same_start(self, checksum: int, whose: str) -> None:
        if not self._world.reduce(checksum == self._backend.start_checksum, all):
            self._world.together(lambda: _refuse_other_weights(self.config, whose))

    def _check_weights_fit(self) -> None:
        config, world = self.config, self._world
        # The model and its reference, two gradients and a spare, Adam's moments, and the sums.
        copies = 8 + config.has_reference + config.shards / world.size + config.staleness
        copies = 1 if config.lora_rank else copies + bool(config.eval_every)
        check_fits(
            f"lm={config.lm!r} ({self._weights:,} weights, on {world.host_size} ranks)",
            4 * self._weights * (copies * world.host_size + 1) * (config.device == "cpu"),
            self._available,
            "Pass --lora-rank 8, start fewer ranks on each host, or take a smaller model.",
        )


def _refuse_other_weights(config: Config, whose: str) -> None:
    raise UsageError(
        f"lm={config.lm!r} holds other weights than {whose}. Put the same model there, on every "
        "host, or start a new run."
    )


def _digests(prompts: Sequence[Prompt], encoded: Sequence[np.ndarray]) -> dict[str, str]:
    """Of the prompts alone, which older checkpoints hold too, and of their columns and tokens."""
    texts, rows = hashlib.sha256(), hashlib.sha256()
    for prompt, tokens in zip(prompts, encoded, strict=True):
        texts.update(ascii((prompt.text, prompt.messages)).encode())
        rows.update(ascii((prompt.columns, tokens.tolist())).encode())
    return {"prompts": texts.hexdigest(), "rows": rows.hexdigest()}
