"""Call `extra_reward` and `advantages` on a rollout, and hold them to their contracts."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from ppo_mpi.base.streams import borrowed_global_generators, derived_seed
from ppo_mpi.base.trees import Tree, on_host, tree_map
from ppo_mpi.config.naming import check_term_names
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.advantages import generalized_advantages
from ppo_mpi.learn.infos import completed
from ppo_mpi.learn.rollout import ExtraRewards, Rollout
from ppo_mpi.learn.state import PolicyState, RunState
from ppo_mpi.nets.backend import EVERY_TARGET, OWN_FIELDS
from ppo_mpi.nets.codecs import MASK_KEY, ObservationCodec, Observations
from ppo_mpi.nets.user_modules import beside_its_inputs, load_hook

UNLIKE_RESULTS = "advantages returns other fields or shapes from one call to the next. Keep them."
_IN_BATCH = {
    *("obs", "next_obs", "action", MASK_KEY, "logp", "logp_proximal", "value", "values"),
    *("advantage", "target", "clip", "valid", "first", "memory", "importance"),
}


class _Info(dict[str, np.ndarray]):
    def __missing__(self, key: str) -> np.ndarray:
        raise UsageError(
            f"A hook read rollout['info'][{key!r}], and info_keys has {list(self)}. Name it in "
            "--info-keys."
        )


class RolloutView(Mapping[str, Any]):
    """One shard's rollout for a hook: copies shaped [envs, steps, ...], made on first use."""

    def __init__(
        self, rollout: Rollout, makers: dict[str, Callable[[], Any]], state: RunState
    ) -> None:
        self.gamma, self.gae_lambda = state.plan.gamma, state.plan.gae_lambda
        self._shape, self._steps, self._makers = rollout.shape, rollout.steps, makers
        self._made: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name == "info" and name not in self._makers:
            return _Info()
        if name not in self._makers:
            raise KeyError(f"The rollout has no {name!r}. It has: {', '.join(self)}.")
        if name not in self._made:
            made = tree_map(self._by_env, self._makers[name]())
            self._made[name] = _Info(made) if name == "info" else made
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def gae(
        self,
        reward: Any,
        value: Any,
        next_value: Any,
        gamma: float | Sequence[float] | None = None,
        gae_lambda: float | Sequence[float] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The built-in (advantage, target), for arrays of [envs, steps] or [envs, steps, N]."""
        arrays = [np.asarray(on_host(array)) for array in (reward, value, next_value)]
        shape, steps = arrays[0].shape, self._steps
        if shape[:2] != self._shape or len(shape) > 3 or any(a.shape != shape for a in arrays):
            raise UsageError(
                f"rollout.gae got arrays of {[list(a.shape) for a in arrays]}. All three must be "
                f"[envs, steps] = {list(self._shape)}, or all [envs, steps, N]."
            )
        given = (self.gamma if gamma is None else gamma), gae_lambda
        rates = [np.asarray(self.gae_lambda if x is None else x) for x in given]
        rows = [array.reshape(shape[0] * shape[1], -1).T for array in arrays]
        for rate in rates:
            if rate.size not in (1, len(rows[0])) or not 0 <= rate.min() <= rate.max() <= 1:
                shown = rate.tolist() if rate.size <= 8 else f"an array of {list(rate.shape)}"
                each = f", or one for each of the {len(rows[0])} columns" * (len(rows[0]) > 1)
                raise UsageError(
                    f"rollout.gae got {shown} as gamma or gae_lambda. Give one number from 0 to "
                    f"1{each}."
                )
        rates = [rate.reshape(-1, 1) for rate in rates]
        ends = [self._unpadded(steps[name]).ravel() for name in ("terminated", "cut")]
        found = generalized_advantages(*rows, *ends, *rates, steps.get("ratio"))  # type: ignore[call-arg]
        return found[0].T.reshape(shape), found[1].T.reshape(shape)

    def _unpadded(self, flat: np.ndarray) -> np.ndarray:
        envs, length = self._shape
        return flat.reshape(envs, -1, *flat.shape[1:])[:, :length]

    def _by_env(self, flat: np.ndarray) -> np.ndarray:
        steps = self._unpadded(flat)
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
        # The trailing shapes of what `advantages` first returned.
        self._layout: Tree | None = None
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
        """(advantage, target), from the reward that is learned from.

        Whatever else the hook returns goes into the rollout's steps.
        """
        found, count = self._call("advantages", rollout, reward, shard), self._config.value_outputs
        if not (isinstance(found, (tuple, list)) and len(found) in (2, 3)):
            raise UsageError(
                f"advantages returned a {type(found).__name__}. Return (advantage, target), "
                f"each [envs, steps] = {list(rollout.shape)}, and then any dict of fields."
            )
        advantage = _checked("The advantage from advantages", found[0], rollout)
        target = _checked("The target from advantages", found[1], rollout, [(), (count,)])
        fields = _own_fields((*found, {})[2], rollout)
        more: Tree = {OWN_FIELDS: fields} if fields else {}
        if count > 1 and target.ndim > 1:
            more[EVERY_TARGET] = target.astype(np.float32)
        layout = tree_map(lambda array: array.shape[1:], more)
        if self._layout not in (None, layout):
            raise UsageError(UNLIKE_RESULTS)
        self._layout = layout
        rollout.steps |= more
        return advantage, target if target.ndim == 1 else target[:, 0]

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
        values = cache(partial(self._values, rollout))
        fields["values"] = lambda: values()[0]
        fields["next_values"] = lambda: np.where(terminated[:, None], np.float32(0), values()[1])
        keys, shapes = self._config.info_keys, self._state.info_shapes
        if keys:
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

    def _values(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        steps = rollout.steps
        if self._config.value_outputs == 1:
            return steps["value"][:, None], steps["next_value"][:, None]
        if "values" in steps:
            return steps["values"], steps["next_values"]
        return rollout.all_values(self._policy.backend)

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


def _own_fields(fields: Any, rollout: Rollout) -> Tree:
    if not isinstance(fields, Mapping):
        raise UsageError(
            f"The third item from advantages is a {type(fields).__name__}. Make it a dict of "
            "fields by name, or leave it out."
        )
    for name in fields:
        if name in _IN_BATCH or not isinstance(name, str):
            raise UsageError(f"advantages cannot name a field {name!r}. Choose another name.")
    found = {}
    for name in sorted(fields):
        flat = _checked(f"The field {name!r} from advantages", fields[name], rollout, None)
        found[name] = flat.astype(np.float32) if flat.dtype.kind == "f" else flat
    return found


def _checked(
    what: str, returned: Any, rollout: Rollout, trailing: Sequence[tuple[int, ...]] | None = ((),)
) -> np.ndarray:
    """Flat and padded like the rollout's steps, with 0 at those that are not real.

    A step's value has one of the `trailing` shapes. With None it has any, and keeps its kind.
    """
    envs, length = rollout.shape
    try:
        values = np.asarray(on_host(returned))
    except ValueError:
        values = np.array(None)
    is_numbers, rest = values.dtype.kind in "biuf", values.shape[2:]
    if not is_numbers or values.shape[:2] != rollout.shape or rest not in (trailing or [rest]):
        found = list(values.shape) if is_numbers else f"a {type(returned).__name__}"
        expected = f"[envs, steps{'' if trailing else ', …'}] = {list(rollout.shape)}"
        wider = "".join(f", or {[envs, length, *own]}" for own in trailing or () if own)
        raise UsageError(f"{what} is {found}, but it must be an array of {expected}{wider}.")
    dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(values.dtype.kind, float)
    padded = np.zeros((envs, rollout.size // envs, *rest), float if trailing else dtype)
    padded[:, :length] = values
    flat = padded.reshape(rollout.size, *rest)
    if "valid" in rollout.steps:
        flat[~rollout.steps["valid"]] = 0
    # The loss squares them, in float32.
    if not np.abs(flat).max(initial=0) < 1e18:
        place = np.argwhere(~(np.abs(padded) < 1e18))[0].tolist()
        raise UsageError(
            f"{what} holds {padded[*place]} at {place}. It must be finite, within ±1e18, "
            f"in all of [envs, steps] = {list(rollout.shape)}."
        )
    return flat
