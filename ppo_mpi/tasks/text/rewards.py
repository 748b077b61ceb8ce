"""A run's rewards, each a user's function or a classifier, and their weighted sum."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ppo_mpi.base import streams
from ppo_mpi.base.messages import log
from ppo_mpi.config.naming import is_placeholder, load_named, name_of
from ppo_mpi.config.options import Config, Named
from ppo_mpi.errors import TrainingError, UsageError, did_you_mean
from ppo_mpi.nets.products import FastProducts
from ppo_mpi.nets.torch_backend import seeded
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text import hub
from ppo_mpi.tasks.text.model import halve_frozen_layers
from ppo_mpi.tasks.text.prompts import Prompt
from ppo_mpi.tasks.text.tokens import rendered

Scorer: TypeAlias = "RewardFunction | Classifier"
# The square of a larger one would overflow the value loss in float32.
_LARGEST = 1e18
_TEXTS = ("prompts", "completions")
_P = inspect.Parameter


class Scores(NamedTuple):
    """One value a completion. NaN stands where a reward, or in `total` every one, gave None."""

    total: np.ndarray
    terms: dict[str, np.ndarray]


class Rewards:
    """Functions are loaded at once, which is quick. Classifiers wait for `load_classifiers`."""

    def __init__(self, config: Config, rows: Sequence[Prompt]) -> None:
        given: Any = config.reward if isinstance(config.reward, (tuple, list)) else [config.reward]
        self._weights = config.reward_weights or [1.0] * len(given)
        if len(self._weights) != len(given):
            raise UsageError(
                f"reward_weights has {len(self._weights)} numbers, and reward names {len(given)}. "
                "Give one weight for each reward."
            )
        self._given = dict(zip(_column_names(given), given, strict=True))
        self._functions = {
            column: load_named(g, "reward")
            for column, g in self._given.items()
            if not _names_a_classifier(g, config)
        }
        if config.reward_label and len(self._functions) == len(given):
            raise UsageError("reward_label has no effect on a reward function. Leave it out.")
        self._bound = self._bound_to(rows)
        self.classifiers: dict[str, Classifier] = {}
        self.columns = list(self._given)

    def on(self, rows: Sequence[Prompt]) -> "Rewards":
        """The same rewards for another file, whose columns may differ. Classifiers are shared."""
        other = copy.copy(self)
        other._bound = self._bound_to(rows) if rows else {}
        return other

    def load_classifiers(self, config: Config, device: torch.device, pulse: Pulse) -> None:
        for column, name in self._given.items():
            if column not in self._functions:
                self.classifiers[column] = Classifier(name, config, device, pulse)

    def _bound_to(self, rows: Sequence[Prompt]) -> dict[str, "RewardFunction"]:
        return {
            column: RewardFunction(function, name_of(self._given[column]), rows)
            for column, function in self._functions.items()
        }

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str], seed: int) -> Scores:
        generators = streams.global_generators()
        with seeded(seed):
            every = self._bound | self.classifiers
            terms = {column: _scored(every[column], prompts, completions) for column in self._given}
        for name in streams.generators_used_since(generators):
            log.warning(
                f"The reward function draws from the global generator of {name}, so results depend "
                "on the rank count and a resume is not exact. Seed a generator from the text."
            )
        weighted = np.array([w * t for w, t in zip(self._weights, terms.values(), strict=True)])
        unscored = np.isnan(weighted).all(0)
        if unscored.any():
            log.warning(
                "For some completions every reward returned None. They are left out of the means "
                "and of their groups; with ppo, their reward is 0. Return a number to score them."
            )
        return Scores(np.where(unscored, np.nan, np.nansum(weighted, 0)), terms)


def _scored(score: Scorer, prompts: Sequence[Prompt], completions: Sequence[str]) -> np.ndarray:
    """Holds a reward to one finite number, or None, for each completion."""
    name = f"reward={score.name}"
    batch = f"{len(prompts)} completions, the first for {prompts[0].described}"
    try:
        returned = _listed(score(prompts, completions))
    except Exception as error:
        where = _culprit(score, prompts, completions, type(error)) or f"a batch of {batch}"
        raise TrainingError(
            f"{name} raised {error!r} on {where}. Fix the function, then resume."
        ) from error
    if not isinstance(returned, list) or len(returned) != len(prompts):
        found = f"{len(returned)} values" if isinstance(returned, list) else f"{returned!r:.60}"
        raise TrainingError(
            f"{name} returned {found} for {batch}. Return a list with one float each."
        )
    rewards = np.array([_number(item) for item in returned])
    for row in np.flatnonzero(~(np.abs(rewards) <= _LARGEST)).tolist():
        if returned[row] is not None:
            raise TrainingError(
                f"{name} returned {returned[row]!r:.60} for "
                f"{_pair(prompts[row], completions[row])}. Return a finite float within "
                f"±{_LARGEST:g}, or None where the reward does not apply."
            )
    return rewards


def _culprit(
    score: Scorer, prompts: Sequence[Prompt], completions: Sequence[str], kind: type
) -> str | None:
    """The first pair on which the function fails alike when it is given that pair alone."""
    for prompt, completion in zip(prompts, completions, strict=True):
        try:
            _listed(score([prompt], [completion]))
        except Exception as error:
            if type(error) is kind:
                return _pair(prompt, completion)
    return None


def _listed(returned: Any) -> Any:
    """A list, if a function returned anything like one."""
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    is_like_one = isinstance(returned, Iterable) and not isinstance(returned, (str, bytes, Mapping))
    return list(returned) if is_like_one else returned


def _names_a_classifier(reward: Named, config: Config) -> bool:
    if not isinstance(reward, str) or is_placeholder(reward):
        return False
    # Some hub names have no owner.
    is_on_hub = ":" not in reward and bool("/" in reward or config.reward_label)
    return is_on_hub or os.path.isdir(os.path.expanduser(reward))


def _column_names(rewards: Sequence[Named]) -> list[str]:
    """reward_ and the last part of each name. Those that would be alike are numbered."""
    columns: list[str] = []
    for reward in rewards:
        name = name_of(reward.func if isinstance(reward, partial) else reward)
        parts = re.findall(r"[^/]+" if "/" in name and ":" not in name else r"[\w-]+", name)
        column, count = f"reward_{(parts or ['model'])[-1]}", 1
        while (numbered := column + f"_{count}" * (count > 1)) in columns:
            count += 1
        columns.append(numbered)
    return columns


def _pair(prompt: Prompt, completion: str) -> str:
    return f"the prompt {prompt.described} with the completion {completion[:200]!r}"


def _number(item: Any) -> float:
    """NaN for what is not one number."""
    item = item.tolist() if hasattr(item, "tolist") else item
    item = item[0] if isinstance(item, list) and len(item) == 1 else item
    try:
        return np.nan if isinstance(item, (str, bytes)) else float(item)
    except (TypeError, ValueError, OverflowError):
        return np.nan


class RewardFunction:
    """Calls a user's function with the columns that it asks for.

    `rows` are all that it will be asked about, so what it lacks is refused at the start.
    """

    def __init__(self, function: Callable[..., Any], name: str, rows: Sequence[Prompt]) -> None:
        self.name, self._function, parameters = name, function, _parameters(function)
        columns = list(dict.fromkeys(column for row in rows for column in row.columns))
        places = [p.name for p in parameters if p.kind <= _P.POSITIONAL_OR_KEYWORD][:2]
        named = [p for p in parameters if p.kind in (_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY)]
        kinds, names = {p.kind for p in parameters}, [p.name for p in named]
        others = [c for c in columns if any(c != row.key and c in row.columns for row in rows)]
        # The first two parameters may have any names, as in score(questions, replies).
        in_order = places[1:] == ["completions"] and not _column_for(places[0], others)
        self._by_place = in_order or (
            "completions" not in names and (len(places) == 2 or _P.VAR_POSITIONAL in kinds)
        )
        if not (self._by_place or "completions" in names or _P.VAR_KEYWORD in kinds):
            raise UsageError(f"reward={name} must take (prompts, completions). Change it.")
        taken = places if self._by_place else []
        self._texts = [t for t in _TEXTS if t in names or _P.VAR_KEYWORD in kinds]
        # Each keyword, and the column that fills it.
        self._columns: dict[str, str] = {}
        for parameter in (p for p in named if p.name not in (*taken, *_TEXTS)):
            if column := _column_for(parameter.name, columns):
                self._columns[parameter.name] = column
            elif parameter.default is _P.empty:
                raise UsageError(
                    f"reward={name} takes {parameter.name!r}, but {rows[0].place} has "
                    f"{', '.join(map(repr, columns[:12])) or 'no columns'}."
                    + (did_you_mean(parameter.name, columns) or " Add that column.")
                )
        if _P.VAR_KEYWORD in kinds:
            used = (*taken, *_TEXTS, *self._columns, *self._columns.values())
            self._columns |= {column: column for column in others if column not in used}

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> Any:
        texts = {"prompts": [prompt.text for prompt in prompts], "completions": list(completions)}
        # Copies, or a function that changed a cell would change what this rank scores later.
        cells = {
            keyword: [copy.deepcopy(prompt.columns.get(column)) for prompt in prompts]
            for keyword, column in self._columns.items()
        }
        if self._by_place:
            return self._function(*texts.values(), **cells)
        return self._function(**{name: texts[name] for name in self._texts}, **cells)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        # A torch module takes anything, and passes it on to `forward`.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # some built-in callables have no signature
        return [_P("texts", _P.VAR_POSITIONAL)]


def _column_for(parameter: str, columns: list[str]) -> str | None:
    """A header such as "Right Answer" fills `right_answer`."""
    alike = (c for c in columns if re.sub(r"\W+", "_", c.strip()).lower() == parameter.lower())
    return parameter if parameter in columns else next(alike, None)


class Classifier:
    """Scores a prompt and its completion together: a label's probability, or the one output."""

    def __init__(self, name: str, config: Config, device: torch.device, pulse: Pulse) -> None:
        source = "reward", name, config.trust_remote_code
        model_config = hub.load_config(*source)
        self.name, self._label = name, _label_index(model_config.id2label, name, config)
        self._model = hub.load_model("AutoModelForSequenceClassification", *source)
        self._model.requires_grad_(False).to(device)
        self._tokenizer = hub.load_tokenizer(*source)
        # What does not fit is cut from the prompt's start, so that the completion always counts.
        self._tokenizer.truncation_side = "left"
        # RoBERTa's positions start at 2.
        positions = (hub.context_length(model_config) or 2**20) - 2
        self._limit = min(self._tokenizer.model_max_length, positions)
        padding = self._tokenizer.pad_token, getattr(model_config, "pad_token_id", None)
        self._batch_size = 1 if None in padding else config.micro_batch_size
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
