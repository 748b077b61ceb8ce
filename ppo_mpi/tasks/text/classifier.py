"""A Hugging Face text classifier as the reward."""

from collections.abc import Sequence

import torch

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.products import FastProducts
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.chat import rendered
from ppo_mpi.tasks.text.model import halve_frozen_layers
from ppo_mpi.tasks.text.prompts import Prompt


class Classifier:
    """Scores a prompt and its completion together: a label's probability, or the one output."""

    def __init__(self, name: str, config: Config, device: torch.device, pulse: Pulse) -> None:
        source = "reward", name, config.trust_remote_code
        model_config = hub.load_config(*source)
        self._label = _label_index(model_config.id2label, name, config)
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
        self._between, self._date = "\n" if config.chat_template else "", config.template_date
        self.template = self._tokenizer.chat_template
        self._device, self._pulse, self._bf16 = device, pulse, config.precision == "bf16"
        if self._bf16:
            halve_frozen_layers(self._model)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float]:
        texts = [self._text(*pair) for pair in zip(prompts, completions, strict=True)]
        parts = []
        for start in range(0, len(texts), self._batch_size):
            inputs = self._tokenizer(
                texts[start : start + self._batch_size],
                add_special_tokens=not self.template,  # which writes them itself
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

    def _text(self, prompt: Prompt, completion: str) -> str:
        messages = [*prompt.conversation, {"role": "assistant", "content": completion}]
        if self.template:
            return rendered(self._tokenizer, messages, self._date, prompt.place)
        return self._between.join(message["content"] for message in messages)


def _label_index(labels: dict[int, str], name: str, config: Config) -> int:
    asked = (config.reward_label or "").strip()
    # Among several rewards, the label may be meant for another.
    if len(labels) == 1 and not (asked and isinstance(config.reward, str)):
        return 0
    for same in str, str.casefold:
        for index, label in labels.items():
            if same(label) == same(asked):
                return int(index)
    fault = f"has no label {asked!r}" if asked else "needs a label"
    raise UsageError(
        f"reward={name!r} {fault}. Pass --reward-label with one of: "
        f"{', '.join(list(labels.values())[:30])}."
    )
