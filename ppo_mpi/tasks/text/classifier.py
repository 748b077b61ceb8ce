"""A Hugging Face text classifier as the reward."""

import torch

from ppo_mpi.config import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.models.products import FastProducts
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.model import halve_frozen_layers


class Classifier:
    """Scores a prompt and its completion together: a label's probability, or the one output."""

    def __init__(self, config: Config, device: torch.device, pulse: Pulse) -> None:
        source = "reward", str(config.reward), config.trust_remote_code
        model_config = hub.load_config(*source)
        self._label = _label_index(model_config.id2label, config)
        self._model = hub.load_model("AutoModelForSequenceClassification", *source)
        self._model.requires_grad_(False).to(device)
        self._tokenizer = hub.load_tokenizer(*source)
        # What does not fit is cut from the prompt's start, so that the completion always counts.
        self._tokenizer.truncation_side = "left"
        # RoBERTa's positions start at 2.
        positions = (hub.context_length(model_config) or 2**20) - 2
        self._limit = min(self._tokenizer.model_max_length, positions)
        can_pad = None not in (
            self._tokenizer.pad_token,
            getattr(model_config, "pad_token_id", None),
        )
        self._batch_size = config.micro_batch_size if can_pad else 1
        self._between = "\n" if config.chat_template else ""
        self._device, self._pulse, self._bf16 = device, pulse, config.precision == "bf16"
        if self._bf16:
            halve_frozen_layers(self._model)

    @torch.no_grad()
    def __call__(self, prompts: list[str], completions: list[str]) -> list[float]:
        texts = [self._between.join(pair) for pair in zip(prompts, completions, strict=True)]
        parts = []
        for start in range(0, len(texts), self._batch_size):
            inputs = self._tokenizer(
                texts[start : start + self._batch_size],
                padding=self._batch_size > 1,
                padding_side="right",
                truncation=True,
                max_length=self._limit,
                return_tensors="pt",
            )
            autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16)
            with autocast, FastProducts():
                parts.append(self._model(**inputs.to(self._device)).logits.float())
            self._pulse.beats += 1
        scores, kind = torch.cat(parts), self._model.config.problem_type
        if kind == "multi_label_classification":
            scores = scores.sigmoid()
        elif kind != "regression" and scores.shape[1] > 1:
            scores = scores.softmax(1)
        return scores[:, self._label].tolist()


def _label_index(labels: dict[int, str], config: Config) -> int:
    asked = (config.reward_label or "").strip()
    if len(labels) == 1 and not asked:
        return 0
    for same in str, str.casefold:
        for index, label in labels.items():
            if same(label) == same(asked):
                return int(index)
    fault = f"has no label {asked!r}" if asked else "needs a label"
    raise UsageError(
        f"reward={config.reward!r} {fault}. Pass --reward-label with one of: "
        f"{', '.join(list(labels.values())[:30])}."
    )
