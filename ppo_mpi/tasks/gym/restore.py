"""Bring one environment back to the middle of an episode.

It and each of its wrappers load their state. Where one has none, the episode is first re-enacted:
reset as it was, and given the same actions. Its attributes and generators are then put right.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from inspect import getattr_static
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.attributes import Attributes, Contents
from ppo_mpi.base.encoding import Unstorable, same_values, storable_copy
from ppo_mpi.base.generators import Generators, forget_spare_normal, set_state, state_of
from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import on_host
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.codecs import Codecs, Observations
from ppo_mpi.tasks.gym.wrappers import all_layers, call_env, wrapper_chain

# An episode of more steps than this is not re-enacted.
KEPT_ACTIONS = 30_000
_LOST = (
    "An environment's attribute {!r} is an iterator or has grown too large, so it was not saved. "
    "If later episodes depend on it, this resume is not exact; define state_dict to save it."
)
# Gymnasium's wrappers have no state_dict. These attributes are all that they carry between steps.
_CARRIED: dict[type, tuple[str, ...]] = {
    gym.wrappers.OrderEnforcing: (),
    gym.wrappers.PassiveEnvChecker: (),
    gym.wrappers.TimeLimit: ("_elapsed_steps",),
    gym.wrappers.FrameStackObservation: ("obs_queue",),
    gym.wrappers.NormalizeObservation: ("obs_rms.mean", "obs_rms.var", "obs_rms.count"),
    gym.wrappers.NormalizeReward: (
        *("return_rms.mean", "return_rms.var", "return_rms.count"),
        "discounted_reward",
    ),
}


class Unsaved:
    """What an environment of any library holds and does not save: attributes, and its generators.

    Make it before the first reset. Call `begin` before every reset, `rewind` before the reset that
    re-enacts a saved episode, and `load_state_dict` after that episode's steps.
    """

    def __init__(self, env: Any, generators: Generators, spaces: Sequence[Any] = ()) -> None:
        """`spaces` are those that it may draw from, if no attribute leads to them."""
        layers = [*all_layers(env), *spaces]
        self._attributes = Attributes(layers, [own for own in layers if has_state_dict(own)])
        self._generators, self.settle = generators, self._attributes.settle
        generators.share(layers)
        self._start: tuple[Contents, Any] | None = None

    def begin(self) -> None:
        self._start = self._attributes.glance(), self._generators.position()

    def state_dict(self) -> dict[str, Any]:
        def at(contents: Contents | None = None, position: Any = None) -> list[Any]:
            return [self._attributes.state_dict(contents), self._generators.state_dict(position)]

        start = self._start and at(*self._start)
        return {"seed": self._generators.seed, "now": at(), "start": start}

    def rewind(self, state: dict[str, Any]) -> None:
        self._load(*state["start"])
        self.begin()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether that mended all: it changed something, and no handle hides the rest."""
        return self._load(*state["now"]) and not self.has_handles(state)

    @staticmethod
    def has_handles(state: dict[str, Any]) -> bool:
        return state["now"][0]["has_handles"]

    def _load(self, attributes: dict[str, Any], generators: dict[str, Any]) -> bool:
        self._generators.load_state_dict(generators)
        return self._attributes.load_state_dict(attributes)


def saved_states(env: Any) -> dict[str, Any]:
    """The state of each wrapper and of the environment, outermost first."""
    try:
        states = [_state_of(layer) for layer in _layers(env)]
    except Unstorable as error:
        return {"states": None, "problem": f"its state_dict holds {error}"}
    except Exception as error:  # the weights must be saved all the same
        return {"states": None, "problem": f"its state_dict raised {error!r}"}
    return {"states": states, "generator": generator_state(env)}


def restore(
    env: Any,
    episode: dict[str, Any],
    calls: list[tuple[int, Call]],
    codecs: Codecs,
    expected: Observations,
    unsaved: Unsaved | None,
) -> str | None:
    """Restore a freshly reset `env`. Returns the reason if that fails. All calls get made."""
    pairs = _with_states(env, episode["layers"])
    reason, waiting, rest = None, list(calls), episode.get("unsaved")

    def rewind() -> None:
        if unsaved and rest:
            unsaved.rewind(rest)

    def arrives() -> bool:
        steps = reenact(env, episode, waiting, codecs.action.decode_each, rewind)
        for obs, _, ended in steps:  # noqa: B007
            if ended:
                return False
        seen = codecs.observation.encode_each([on_host(obs)])
        return all(np.array_equal(array, expected[key]) for key, array in seen.items())

    if _lacks_state(pairs):
        with _normalizers_held(pairs):
            reason = why_not_reenacted(episode["actions"] is not None, arrives)
    for _, call in waiting:
        call_env(env, call)
    return load_states(env, episode, unsaved, reason)


def load_states(
    env: Any, episode: dict[str, Any], unsaved: Unsaved | None, reason: str | None
) -> str | None:
    """After re-enacting, which failed if there is a `reason`. Returns why it is not restored."""
    saved, rest = episode["layers"], episode.get("unsaved")
    pairs = _with_states(env, saved)
    # A state_dict answers for all that it wraps, even where re-enacting goes astray.
    if any(state is not None and has_state_dict(layer) for layer, state in pairs):
        reason = None
    if unsaved and rest and unsaved.load_state_dict(rest) and "problem" not in saved:
        reason = None
    for path in rest["now"][0]["lost"] if rest and not reason else ():
        log.warning(_LOST.format(path.partition("/")[2]))
    try:
        unloaded = [key for layer, state in reversed(pairs) for key in _load_into(layer, state)]
    except Exception as error:
        return f"its load_state_dict raised {error!r}"
    _set_generator(env, saved.get("generator"))
    if unloaded:
        return f"its load_state_dict does not restore {unloaded[0]!r}, which its state_dict saves"
    return reason and saved.get("problem", f"{reason}; give it state_dict and load_state_dict")


def why_not_reenacted(has_actions: bool, arrives: Callable[[], bool]) -> str | None:
    """`arrives` re-enacts an episode, and says whether that led to the saved observation."""
    if not has_actions:
        return f"its episode is longer than the {KEPT_ACTIONS:,} steps whose actions are kept"
    try:
        return None if arrives() else "taking its episode's actions again gave another observation"
    except Exception as error:  # such as a recorded action that is not legal on another course
        return f"taking its episode's actions again raised {type(error).__name__}"


def reenact(
    env: Any,
    episode: dict[str, Any],
    calls: list[tuple[int, Call]],
    decode: Callable[[np.ndarray], Any],
    rewind: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Any, Any, bool]]:
    """Yield (observation, reward, ended) for the episode's reset and each of its steps.

    Each of `calls` is made at the moment at which it first was, and removed from the list.
    """
    seed, generator, clock, calls_before = episode["origin"]
    for _ in range(calls_before):
        call_env(env, calls.pop(0)[1])
    if generator is not None:
        env.reset(seed=seed)
    rewind()
    _set_generator(env, generator)
    obs, _ = env.reset(seed=seed) if generator is None else env.reset()
    yield obs, 0.0, False
    for now, action in enumerate(decode(episode["actions"]), clock):
        while calls and calls[0][0] <= now:
            call_env(env, calls.pop(0)[1])
        forget_spare_normal()
        obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, reward, bool(terminated or truncated)


def _layers(env: Any) -> list[Any]:
    return list(wrapper_chain(env) if isinstance(env, gym.Env) else all_layers(env))


def _with_states(env: Any, saved: dict[str, Any]) -> list[tuple[Any, Any]]:
    layers = _layers(env)
    states = saved["states"] if len(saved["states"] or ()) == len(layers) else [None] * len(layers)
    return list(zip(layers, states, strict=True))


def _lacks_state(pairs: list[tuple[Any, Any]]) -> bool:
    for layer, state in pairs:
        if state is None:
            return True
        if getattr(layer, "saves_inner_layers", False):
            break
    return False


@contextmanager
def _normalizers_held(pairs: list[tuple[Any, Any]]) -> Iterator[None]:
    """The saved statistics are those that the expected observation was scaled by."""
    held = []
    for layer, state in pairs:
        if type(layer) is gym.wrappers.NormalizeObservation and layer.update_running_mean:
            _load_into(layer, state)
            layer.update_running_mean = False
            held.append(layer)
    yield
    for layer in held:
        layer.update_running_mean = True


def generator_state(env: Any) -> Any:
    return state_of(_generator(env)) or {}


def _generator(env: Any) -> Any:
    inner = env.unwrapped
    if getattr(type(inner), "np_random", None) is gym.Env.np_random:
        # This property would make an unseeded generator where the environment has none.
        return getattr(inner, "_np_random", None)
    try:
        return inner.np_random
    except Exception:  # some libraries have one only between a reset and the episode's end
        return None


def _set_generator(env: Any, state: Any) -> None:
    if state:
        set_state(env.unwrapped.np_random, state)


def has_state_dict(layer: Any) -> bool:
    """Its own: some wrappers pass every other name on to what they wrap."""
    return all(getattr_static(layer, name, None) for name in ("state_dict", "load_state_dict"))


def _state_of(layer: Any) -> Any:
    """None if the layer's state is not known."""
    if has_state_dict(layer):
        return storable_copy(layer.state_dict())
    if (paths := _CARRIED.get(type(layer))) is None:
        return None
    return storable_copy({path: reduce(getattr, path.split("."), layer) for path in paths})


def _load_into(layer: Any, state: Any) -> list[Any]:
    """Returns the entries of `state` on which the layer's `load_state_dict` had no effect."""
    if state is None:
        return []
    if not has_state_dict(layer):
        for path in _CARRIED.get(type(layer), ()):
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, layer), name, storable_copy(state[path]))
        return []
    before = _entries(layer)
    layer.load_state_dict(storable_copy(state))
    after = _entries(layer)
    # An entry that moved is trusted: an emulator's bytes need not come back as they went in.
    return [
        key
        for key in before
        if key in after and isinstance(state, Mapping) and key in state
        if same_values(before[key], after[key]) and not same_values(after[key], state[key])
    ]


def _entries(layer: Any) -> Mapping[Any, Any]:
    state = _state_of(layer)
    return state if isinstance(state, Mapping) else {}
