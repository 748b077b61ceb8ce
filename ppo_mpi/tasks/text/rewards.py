"""Score completions with a user's function, and hold it to one finite number each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_mpi.errors import TrainingError
from ppo_mpi.tasks.text.prompts import Prompt

Score = Callable[[list[str], list[str]], Any]
# The square of a larger one would overflow the value loss in float32.
_LARGEST = 1e18


class Reward:
    def __init__(self, score: Score, name: str, path: str | None) -> None:
        self._score, self._name, self._path = score, f"reward={name}", path

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> np.ndarray:
        batch = f"{len(prompts)} completions, the first for {prompts[0].described(self._path)}"
        try:
            returned = self._call(prompts, completions)
        except Exception as error:
            where = self._culprit(prompts, completions, type(error)) or f"a batch of {batch}"
            raise TrainingError(
                f"{self._name} raised {error!r} on {where}. Fix the function, then resume."
            ) from error
        if not isinstance(returned, list) or len(returned) != len(prompts):
            found = f"{len(returned)} values" if isinstance(returned, list) else f"{returned!r:.60}"
            raise TrainingError(
                f"{self._name} returned {found} for {batch}. Return a list with one float each."
            )
        rewards = np.array([_number(item) for item in returned])
        for row in np.flatnonzero(~(np.abs(rewards) <= _LARGEST)).tolist():
            raise TrainingError(
                f"{self._name} returned {returned[row]!r:.60} for "
                f"{self._pair(prompts[row], completions[row])}. Return a finite float, "
                f"within ±{_LARGEST:g}."
            )
        return rewards

    def _call(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> Any:
        """A list, if the function returns anything like one."""
        returned = self._score([prompt.text for prompt in prompts], list(completions))
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        listed = isinstance(returned, Iterable) and not isinstance(returned, (str, bytes, Mapping))
        return list(returned) if listed else returned

    def _culprit(
        self, prompts: Sequence[Prompt], completions: Sequence[str], kind: type
    ) -> str | None:
        """The first pair on which the function fails alike when it is given that pair alone."""
        for prompt, completion in zip(prompts, completions, strict=True):
            try:
                self._call([prompt], [completion])
            except Exception as error:
                if type(error) is kind:
                    return self._pair(prompt, completion)
        return None

    def _pair(self, prompt: Prompt, completion: str) -> str:
        return f"the prompt {prompt.described(self._path)} with the completion {completion[:200]!r}"


def _number(item: Any) -> float:
    """NaN for what is not one number."""
    item = item.tolist() if hasattr(item, "tolist") else item
    item = item[0] if isinstance(item, list) and len(item) == 1 else item
    try:
        return np.nan if isinstance(item, (str, bytes)) else float(item)
    except (TypeError, ValueError, OverflowError):
        return np.nan
