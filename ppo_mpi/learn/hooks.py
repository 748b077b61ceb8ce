"""Call `extra_reward` and `advantages` on a rollout, and hold them to their contracts."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from ppo_mpi.base.streams import borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import tree_map
from ppo_mpi.config.naming import check_term_names
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.infos import completed
from ppo_mpi.learn.rollout import ExtraRewards, Rollout
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.codecs import MASK_KEY, ObservationCodec, Observations
from ppo_mpi.nets.user_modules import beside_its_inputs, load_hook


class RolloutView(Mapping[str, Any]):
    """One shard's rollout for a hook: copies shaped [envs, steps, ...], made on first use."""

    def __init__(
        self, rollout: Rollout, makers: dict[str, Callable[[], Any]], state: RunState
    ) -> None:
        self.gamma, self.gae_lambda = state.plan.gamma, state.plan.gae_lambda
        self._shape, self._makers = rollout.shape, makers
        self._made: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._makers:
            raise KeyError(f"The rollout has no {name!r}. It has: {', '.join(self)}.")
        if name not in self._made:
            self._made[name] = tree_map(self._by_env, self._makers[name]())
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def _by_env(self, flat: np.ndarray) -> np.ndarray:
        envs, length = self._shape
        steps = flat.reshape(envs, -1, *flat.shape[1:])[:, :length]
        # Torch's results change with the alignment of their inputs, which NumPy leaves to chance.
        memory = np.empty(steps.nbytes + 64, np.uint8)
        copy = memory[-memory.ctypes.data % 64 :][: steps.nbytes].view(flat.dtype)
        copy = copy.reshape(steps.shape)
        copy[...] = steps
        return copy


class RolloutHooks:
    def __init__(self, config: Config, state: RunState, policy: PolicyState) -> None:
        self._config, self._state, self._policy = config, state, policy
        self._hooks = {name: load_hook(config, name) for name in ("extra_reward", "advantages")}
        # For `build_rollouts`.
        self.extra_rewards: ExtraRewards | None = (
            None if config.extra_reward is None else self._extra_rewards
        )

    def _extra_rewards(self, rollout: Rollout, shard: int) -> dict[str, np.ndarray]:
        """The named terms, flat like the rollout's steps."""
        if self._config.has_loss_hook:  # so that the loss can train what the hook predicts
            rollout.steps["next_obs"] = rollout.next_obs()
        terms = self._call("extra_reward", rollout, rollout.steps["reward"], shard)
        if not isinstance(terms, Mapping):
            raise UsageError(
                f"extra_reward returned a {type(terms).__name__}. Return a dict of named terms, "
                f"each [envs, steps] = {list(rollout.shape)}."
            )
        check_term_names("extra_reward", terms, self._config.info_keys)
        return {n: _checked(f"extra_reward term {n!r}", term, rollout) for n, term in terms.items()}

    def advantages(
        self, rollout: Rollout, reward: np.ndarray, shard: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """(advantage, target), from the reward that is learned from."""
        pair = self._call("advantages", rollout, reward, shard)
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise UsageError(
                f"advantages returned a {type(pair).__name__}. Return (advantage, target), "
                f"each [envs, steps] = {list(rollout.shape)}."
            )
        return (
            _checked("The advantage from advantages", pair[0], rollout),
            _checked("The target from advantages", pair[1], rollout),
        )

    def _call(self, option: str, rollout: Rollout, reward: np.ndarray, shard: int) -> Any:
        hook, torch = self._hooks[option], sys.modules.get("torch")
        assert hook is not None
        view = RolloutView(rollout, self._fields(rollout, reward), self._state)
        seed = derived_seed(self._config.seed, option, self._state.iteration, shard)
        without_gradients = torch.no_grad() if torch else nullcontext()
        with borrowed_global_generators(seed), without_gradients, beside_its_inputs(hook):
            return hook(view)

    def _fields(self, rollout: Rollout, reward: np.ndarray) -> dict[str, Callable[[], Any]]:
        steps, codec = rollout.steps, rollout.codec
        terminated = steps["terminated"]
        stored = [
            name for name in ("action", "logp", "value", "terminated", "ratio") if name in steps
        ]
        # Replayed rollouts lie end to end in one row, so there each one's end is a truncation.
        ends = "cut" if "ratio" in steps else "done"
        fields: dict[str, Callable[[], Any]] = {name: partial(steps.get, name) for name in stored}
        fields |= {
            "reward": lambda: reward,
            "next_value": lambda: np.where(terminated, np.float32(0), steps["next_value"]),
            "truncated": lambda: steps[ends] & ~terminated,
            "valid": lambda: steps.get("valid", np.ones_like(terminated)),
        }
        keys, shapes = self._config.info_keys, self._state.info_shapes
        fields["info"] = lambda: completed(steps.get("info", {}), rollout.size, keys, shapes)
        if codec:
            fields |= {
                "obs": lambda: codec.decode(steps["obs"]),
                "next_obs": lambda: codec.decode(rollout.next_obs()),
                "inputs": lambda: self._inputs(codec, steps["obs"]),
                "next_inputs": lambda: self._inputs(codec, rollout.next_obs()),
            }
            fields |= {MASK_KEY: lambda: steps["obs"]["mask"]} if "mask" in steps["obs"] else {}
        return fields

    def _inputs(self, codec: ObservationCodec, obs: Observations) -> Any:
        """As `ActorCritic.inputs`."""
        inputs = dict(obs)
        if self._config.normalize_obs and "vector" in obs:
            mean, scale = self._policy.normalizer
            inputs["vector"] = ((obs["vector"] - mean) * scale).clip(
                -self._config.clip_obs, self._config.clip_obs
            )
        for image in codec.images:
            inputs[image.key] = (obs[image.key] * np.float32(image.scale)).transpose(0, 3, 1, 2)
        return codec.nested(inputs, obs)


def _checked(what: str, returned: Any, rollout: Rollout) -> np.ndarray:
    """Flat and padded like the rollout's steps, with 0 at those that are not real."""
    (envs, length), expected = rollout.shape, f"[envs, steps] = {list(rollout.shape)}"
    try:
        values = np.asarray(
            returned.detach().cpu().double() if hasattr(returned, "detach") else returned
        )
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "biuf" or values.shape != rollout.shape:
        found = (
            list(values.shape) if values.dtype.kind in "biuf" else f"a {type(returned).__name__}"
        )
        raise UsageError(f"{what} is {found}, but it must be an array of {expected}.")
    padded = np.zeros((envs, len(rollout.steps["logp"]) // envs))
    padded[:, :length] = values
    flat = np.where(rollout.steps.get("valid", True), padded.ravel(), 0.0)
    # The loss squares them, in float32.
    for row in np.flatnonzero(~(np.abs(flat) < 1e18)):
        place = list(divmod(int(row), padded.shape[1]))
        raise UsageError(
            f"{what} holds {flat[row]} at {place}. It must be finite, within ±1e18, "
            f"in all of {expected}."
        )
    return flat
