"""The text task: a causal language model completes prompts, and a reward scores the text."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo_mpi.backends.devices import pick_device
from ppo_mpi.batch.plan import Plan
from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.models.user_modules import UserModules
from ppo_mpi.options.naming import is_placeholder, load_named, name_of
from ppo_mpi.parallel.world import World
from ppo_mpi.state import PolicyState, RunState
from ppo_mpi.storage.names import MODEL, POLICY, SAMPLES, holds_run
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.ram import available_bytes, check_fits
from ppo_mpi.tasks.rollout import OneShard, Report
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.classifier import Classifier
from ppo_mpi.tasks.text.collector import TextCollector
from ppo_mpi.tasks.text.penalty import adapted_scale
from ppo_mpi.tasks.text.prompts import Prompt, read_prompts
from ppo_mpi.tasks.text.rewards import Reward, Score
from ppo_mpi.tasks.text.saving import save_model
from ppo_mpi.tasks.text.tokens import encode_prompts, stop_tokens

# What a rollout holds for each completion token at the peak, and how many float32 arrays as wide
# as the vocabulary a backward pass holds.
_TOKEN_BYTES, _LOGIT_COPIES = 160, 5


class TextTask:
    why_this_backend = "a language model"

    def __init__(
        self, config: Config, state: RunState, world: World, warn: Callable[[str], None]
    ) -> None:
        self.config, self._state, self._world = replace(config, backend="torch"), state, world
        self._warn, self._available = warn, available_bytes()
        self._kl_scale = 1.0
        self._samples: list[dict[str, Any]] = []
        # Cheap checks come first: importing transformers takes seconds, and a download minutes.
        _check_options(config)
        prompts = world.broadcast(world.on_root(self._read_prompts))
        assert prompts
        self._prompts_digest = _digest(prompts)
        function = _reward_function(config)
        with ExitStack() as resources:
            resources.enter_context(hub.hushed_libraries(world.is_root and not config.quiet))
            self._build(prompts, function)
            self._resources = resources.pop_all()

    def _read_prompts(self) -> list[Prompt]:
        config = self.config
        out = Path(config.out or config.resume or "")
        if (config.out or config.resume) and (out / MODEL).exists() and not holds_run(out):
            raise UsageError(
                f"{out} already holds {MODEL}, which a new run would overwrite. Pass another --out."
            )
        return read_prompts(str(config.prompts), config.prompt_column, self._warn)

    def _build(self, prompts: list[Prompt], function: Score | None) -> None:
        config, world, pulse = self.config, self._world, self._world.pulse
        device = pick_device(config.device, world.host_rank)
        source = "lm", str(config.lm), config.trust_remote_code
        context = hub.context_length(hub.load_config(*source))
        self._tokenizer = tokenizer = hub.load_tokenizer(*source)
        encoded = encode_prompts(prompts, tokenizer, config, context, pulse)
        self._longest_prompt = max(map(len, encoded))
        score = function or Classifier(config, device, pulse)
        lm = hub.load_model("AutoModelForCausalLM", *source)
        pulse.beats += 1
        self._weights = lm.num_parameters()
        self._check_weights_fit()
        known = len(lm.get_input_embeddings().weight)
        for prompt, tokens in zip(prompts, encoded, strict=True):
            if tokens.max() >= known:
                raise UsageError(
                    f"The prompt {prompt.described(config.prompts)} has token {tokens.max()}, but "
                    f"the model knows only {known}. Give the model its own tokenizer."
                )
        self._backend = TextBackend(lm, stop_tokens(tokenizer, lm), config, device, pulse)
        self.policy = PolicyState(self._backend, user_modules=UserModules.of(config))
        self.policies = {"": self.policy}
        for notice in self._backend.notices if self._state.iteration == 0 else ():
            self._warn(notice)
        self.check_memory(self._state.plan)
        if not self._backend.decoder.cached:
            self._warn("This model has no usable key-value cache, so decoding is slower.")
        if not self._backend.decoder.padded:
            self._warn("Padding changes this model's output, so only equal lengths share a batch.")

        reward = Reward(score, name_of(config.reward), config.prompts)
        collector = TextCollector(
            *(config, self._state, self._backend, prompts, encoded, tokenizer, reward),
            *(self._kl_coefficient, self._warn),
        )
        self.collectors = [
            OneShard(collector, s, config.shards) for s in world.shards_of(config.shards)
        ]
        how = f"LoRA rank {config.lora_rank}" if config.lora_rank else "all weights"
        self.title = f"{config.lm} ({how}, {len(prompts):,} prompts)"

    def check_memory(self, plan: Plan) -> None:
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
        count, extra = report.env_steps, report.extra
        kl = extra.kl / count
        columns = {
            "reference_kl": kl,
            "reference_kl_coef": self._kl_coefficient(),
            "tokens": extra.tokens,
            "ended_fraction": extra.ended / count,
        }
        if target := self.config.reference_kl_target:
            self._kl_scale = adapted_scale(self._kl_scale, kl, target, count)
        samples = dict(extra.samples)
        self._samples = [samples[index] for index in sorted(samples)]
        return columns

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        return [(SAMPLES, {"iteration": self._state.iteration} | row) for row in self._samples]

    def remember_as_best(self) -> None:
        """Only the latest model is kept: the best reward alone would favour the most drifted."""

    def save_policy(self, folder: Path) -> None:
        config = self.config
        save_model(self._backend.module.lm, self._tokenizer, bool(config.lora_rank), folder / MODEL)
        self._world.pulse.beats += 1
        self.snapshot().write(folder / POLICY)

    def snapshot(self) -> StoredPolicy:
        moments = self.policy.observations, self.policy.returns
        return StoredPolicy(self._backend.tensors(), {"lm": self.config.lm}, *moments)

    def state_dict(self) -> dict[str, Any]:
        return {
            "kl_scale": self._kl_scale,
            "prompts": self._prompts_digest,
            "start": self._backend.start_checksum,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_same_start(state["start"], "this run started from")
        self._kl_scale = state["kl_scale"] if self.config.reference_kl_target else 1.0
        if state["prompts"] != self._prompts_digest:
            self._warn(
                f"The prompts in {self.config.prompts} have changed since the checkpoint. "
                "The run goes on with the new ones, so this resume is not exact."
            )

    def close(self) -> None:
        self._resources.close()

    def _kl_coefficient(self) -> float:
        return self.config.reference_kl_coef * self._kl_scale

    def _check_same_start(self, checksum: int, whose: str) -> None:
        if not self._world.reduce(checksum == self._backend.start_checksum, all):
            self._world.together(lambda: _refuse_other_weights(self.config, whose))

    def _check_weights_fit(self) -> None:
        config, world = self.config, self._world
        # The model and its reference, two gradients and a spare, Adam's moments, and the sums.
        copies = 1 if config.lora_rank else 9 + config.shards / world.size + config.staleness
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


def _check_options(config: Config) -> None:
    if not config.prompts:
        raise UsageError("lm needs prompts. Pass --prompts with a text, JSON Lines or CSV file.")
    if not config.reward:
        raise UsageError("lm needs a reward. Pass --reward with module:function or a classifier.")
    if config.backend == "fused":
        raise UsageError("backend=fused cannot be combined with lm. Use --backend torch.")
    if config.reference_kl_target and not config.reference_kl_coef:
        raise UsageError("reference_kl_target cannot adapt a reference_kl_coef of 0. Raise that.")


def _reward_function(config: Config) -> Score | None:
    """None if the reward names a classifier."""
    reward: Any = config.reward
    if isinstance(reward, str) and not is_placeholder(reward):
        if os.path.isdir(os.path.expanduser(reward)) or ("/" in reward and ":" not in reward):
            return None
        if config.reward_label and ":" not in reward:  # some hub names have no owner
            return None
    if config.reward_label:
        raise UsageError("reward_label has no effect on a reward function. Leave it out.")
    return load_named(reward, "reward")


def _digest(prompts: Sequence[Prompt]) -> str:
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(ascii((prompt.text, prompt.messages)).encode())
    return digest.hexdigest()
