"""A sequence classifier, or a reward model, as a reward."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.products import FastProducts
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.model import halve_frozen_layers
from ppo_mpi.tasks.text.reward_function import Sample
from ppo_mpi.tasks.text.tokens import ChatTemplate, needs_special_tokens


class Classifier:
    """Scores a prompt and its completion together: a label's probability, or the one output."""

    def __init__(self, name: str, config: Config, device: torch.device, pulse: Pulse) -> None:
        source = hub.Source("reward", name, config.trust_remote_code)
        model_config = hub.load_config(source)
        self.name, self._label = name, _label_index(model_config.id2label, name, config)
        self._model = hub.load_model("AutoModelForSequenceClassification", source)
        self._model.requires_grad_(False).to(device)
        self._tokenizer = hub.load_tokenizer(source)
        # What does not fit is cut from the prompt's start, so that the completion always counts.
        self._tokenizer.truncation_side = "left"
        # RoBERTa's positions start at 2.
        positions = (hub.context_length(model_config) or 2**20) - 2
        self._limit = min(self._tokenizer.model_max_length, positions)
        self._between, self.template = "\n" * config.chat_template, self._tokenizer.chat_template
        self._chat = ChatTemplate(self._tokenizer, config.template_date) if self.template else None
        self._device, self._pulse, self._bf16 = device, pulse, config.precision == "bf16"
        self._batch_size = config.micro_batch_size if self._ignores_padding() else 1
        if self._bf16:
            halve_frozen_layers(self._model)

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        texts, parts = list(map(self._text, samples)), []
        for start in range(0, len(texts), self._batch_size):
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                parts.append(self._logits(texts[start : start + self._batch_size]))
            self._pulse.beats += 1
        scores, kind = torch.cat(parts), self._model.config.problem_type
        if kind == "multi_label_classification":
            scores = scores.sigmoid()
        elif kind != "regression" and scores.shape[1] > 1:
            scores = scores.softmax(1)
        return scores[:, self._label].tolist()

    @torch.no_grad()
    def _logits(self, texts: Sequence[str]) -> Tensor:
        rows, limits = [], {"truncation": True, "max_length": self._limit}
        for text in texts:
            special = not self.template and needs_special_tokens(self._tokenizer, text)
            rows.append(self._tokenizer(text, add_special_tokens=special, **limits))
        # A decoder finds the end of a text by its config's padding, whatever its tokenizer's is.
        padding = getattr(self._model.config.get_text_config(), "pad_token_id", None) or 0
        inputs = {
            name: pad_sequence(
                [torch.tensor(row[name]) for row in rows],
                batch_first=True,
                padding_value=padding if name == "input_ids" else 0,
            ).to(self._device)
            for name in rows[0]
        }
        with FastProducts():
            return self._model(**inputs).logits.float()

    def _ignores_padding(self) -> bool:
        """Some architectures take no mask, or read the last position whatever it holds."""
        texts = ["a", "a b c d e f"]
        with suppress(Exception):  # a model's own code may raise anything
            return torch.allclose(self._logits(texts)[0], self._logits(texts[:1])[0], 1e-4, 1e-4)
        return False

    def _text(self, sample: Sample) -> str:
        if self._chat:
            return self._chat.answered(sample.prompt, sample.completion)
        turns = sample.prompt.conversation
        between = "" if turns[-1]["role"] == "assistant" else self._between
        return self._between.join(turn["content"] for turn in turns) + between + sample.completion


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
