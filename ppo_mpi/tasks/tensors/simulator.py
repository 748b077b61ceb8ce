"""One shard's simulator: how it is made and seeded, what a step gives, and what can be saved."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo_mpi.base.encoding import storable_copy
from ppo_mpi.base.generators import Generators
from ppo_mpi.base.trees import Tree, on_host, tree_items, tree_map
from ppo_mpi.config.naming import load_named, name_of
from ppo_mpi.config.options import Config
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.learn.state import Call
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.spaces import pick
from ppo_mpi.nets.torch_backend import TorchBackend
from ppo_mpi.tasks.gym.adapters import BuiltEnv
from ppo_mpi.tasks.gym.factory import MJLAB, called, chosen_keys, logging_warnings, parameters_of
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.restore import has_state_dict
from ppo_mpi.tasks.gym.vec_envs import is_simulator
from ppo_mpi.tasks.tensors import mjlab

# Isaac Lab and mjlab count their steps in this, and their curricula read it.
_COUNTER = "common_step_counter"


class Outcome(NamedTuple):
    # [3, envs]: the reward, whether the episode ended, and whether that was a time-out.
    figures: Tensor
    # As the simulator gave them, which it may overwrite at its next step.
    extras: Mapping[str, Any]


class Maker:
    """Makes the simulators of a config's `env`."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.name, self._kwargs, env = name_of(config.env), config.env_kwargs, config.env
        self.is_borrowed, self.device = isinstance(env, BuiltEnv), device
        self._factory: Callable[..., Any]
        if isinstance(env, str) and env.startswith(MJLAB):
            task = env.removeprefix(MJLAB)
            self._factory = lambda num_envs, **more: mjlab.make(task, num_envs, str(device), **more)
        elif isinstance(env, str) and not re.search("[:<]", env):
            raise UsageError(f"env={env} is no simulator. Give mjlab:TASK or module:factory.")
        else:
            self._factory = load_named(env, "env")
        self.takes_size = "num_envs" in parameters_of(self._factory) - self._kwargs.keys()

    def __call__(self, count: int) -> Any:
        size = {"num_envs": count} if self.takes_size else {}
        with logging_warnings():
            env = called(self._factory, self._kwargs | size, self.name)
        if not is_simulator(env):
            raise UsageError(
                f"env={self.name} gave a {type(env).__name__}, where a simulator is expected. That "
                "has num_envs, num_actions, get_observations and step, as rsl_rl's VecEnv has."
            )
        if self.takes_size and env.num_envs != count:
            raise UsageError(
                f"env={self.name} was asked for {count} environments, and made {env.num_envs}. "
                "Make it honour num_envs."
            )
        return env


class Simulator:
    """Its code runs with global generators of its own. Give it `read` before it steps."""

    env: Any
    size: int
    device: torch.device
    # What the policy acts on next.
    obs: Tree
    _generators: Generators

    def __init__(self, maker: Maker, count: int, seeds: Seeds, shard: int = 0) -> None:
        self._maker, self._seeds, self._shard = maker, seeds, shard
        self._clock, self._calls, self._stagger = 0, list[Call](), False
        self._make(count)

    @property
    def observation_space(self) -> spaces.Dict:
        """Of all groups."""
        return _space_of(self._groups, self.size)

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (int(self.env.num_actions),))

    @property
    def time_limits(self) -> np.ndarray:
        """Each environment's, in steps. Infinite where there is none."""
        limit = getattr(self.env, "max_episode_length", None)
        limits = np.ravel(np.inf if limit is None else on_host(limit)).astype(float)
        return np.broadcast_to(limits, self.size)

    def read(self, codecs: Codecs, indices: Sequence[int] = (), stagger: bool = False) -> None:
        """`indices` are those of its environments in the run."""
        self.codecs, self.indices, self._stagger = codecs, list(indices), stagger
        self._take_up()

    def step(self, actions: Tensor) -> Outcome:
        """It waits for no device. `obs` becomes new tensors."""
        self._clock += 1
        with self._generators, torch.no_grad():
            result = self.env.step(actions.clone())  # which it may keep, or clip in place
            try:
                groups, reward, done, extras = result
                parts = reward, done, extras.get("time_outs")
                figures = actions.new_zeros(3, self.size)
                for row, part in zip(figures, parts, strict=True):
                    if part is not None:
                        row.copy_(part.reshape(self.size))
                self.obs = self._encoded(_as_groups(groups))
            except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
                raise UsageError(
                    f"The simulator's step cannot be read ({error!r}). It must return the groups "
                    f"of get_observations, rewards and dones as tensors of [{self.size}], and a "
                    "dict of extras."
                ) from error
        return Outcome(figures, extras)

    def fault_in(self, obs: Tree, reward: Any = (), steps_ago: int = 0) -> TrainingError | None:
        """It waits for the device."""
        if not (fault := self.codecs.fault_in(on_host(obs), reward)):
            return None
        return TrainingError(
            f"Environment {fault[0]} of shard {self._shard}'s simulator returned {fault[1]} at its "
            f"step {self._clock - steps_ago}. Fix the simulator, or let it reset such environments."
        )

    def resize(self, indices: Sequence[int]) -> int:
        """No environment keeps its episode."""
        counter = self._counter
        self.close()
        self.indices = list(indices)
        self._make(len(indices))
        self.begin_again(self._calls, counter)
        return 0

    def call(self, call: Call) -> None:
        self._send(call)
        self._calls.append(call)

    def begin_again(self, calls: Sequence[Call], counter: int | None = None) -> None:
        """New episodes, in a simulator that has had no call yet."""
        self._calls = list(calls)
        for call in calls:
            self._send(call)
        if counter is not None:
            setattr(self._inner, _COUNTER, counter)
        self._begin(self._seeds.of(self._shard, self._clock + 1))
        self._take_up()

    def state_dict(self) -> dict[str, Any]:
        state = {"clock": self._clock, "calls": self._calls, "counter": self._counter}
        if has_state_dict(self.env):
            with self._generators:
                own = tree_map(_on_cpu, dict(self.env.state_dict()))
            state |= {"simulator": storable_copy(own), "generators": self._generators.state_dict()}
            state |= {"seen": on_host(self.obs), "partial": self.is_partial}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Returns the positions that begin a new episode instead, each with the reason."""
        self._clock = state["clock"]
        self.begin_again(state["calls"], state["counter"])
        if "simulator" not in state:
            return dict.fromkeys(range(self.size), "the simulator has no state_dict")
        self._generators = Generators(state["generators"]["seed"])
        with self._generators:
            self.env.load_state_dict(storable_copy(state["simulator"]))
        self._generators.load_state_dict(state["generators"])
        self.obs = {name: torch.tensor(a, device=self.device) for name, a in state["seen"].items()}
        self.is_partial = state["partial"].copy()
        return {}

    def close(self) -> None:
        env, self.env = self.env, None
        if hasattr(env, "close") and not self._maker.is_borrowed:
            env.close()

    @property
    def _inner(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def _counter(self) -> int | None:
        return int(count) if (count := getattr(self._inner, _COUNTER, None)) is not None else None

    def _make(self, count: int) -> None:
        """Always from the same seed, so that what it draws as it is built comes back."""
        with self._seeded(seed := self._seeds.of(self._shard)):
            self.env = self._maker(count)
        self.size = self.env.num_envs
        try:
            self._begin(seed + 1)
        except BaseException:
            self.close()
            raise
        # MuJoCo Playground's names its device only when it was given one.
        found = (leaf.device for _, leaf in tree_items(self._groups) if torch.is_tensor(leaf))
        self.device = torch.device(getattr(self.env, "device", None) or next(found, "cpu"))

    def _seeded(self, seed: int) -> Generators:
        self._generators = Generators(seed)
        torch.cuda.manual_seed(seed)  # which does nothing until a GPU is used
        return self._generators

    def _begin(self, seed: int) -> None:
        """It is seeded again, since its factory may have set one seed on all ranks."""
        with self._seeded(seed), torch.no_grad(), redirect_stdout(io.StringIO()):
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            if hasattr(self.env, "reset"):
                self.env.reset()
            self._groups = _as_groups(self.env.get_observations())

    def _take_up(self) -> None:
        self.obs = self._encoded(self._groups)
        if fault := self.fault_in(self.obs):
            raise fault
        elapsed = getattr(self.env, "episode_length_buf", None)
        if self._stagger and elapsed is not None and np.isfinite(each := self.time_limits).any():
            finite = np.nan_to_num(each, posinf=0).astype(np.float32)
            limits = torch.from_numpy(finite).to(elapsed.device)
            with self._generators, torch.inference_mode(elapsed.is_inference()):
                elapsed.copy_(torch.rand(self.size, device=elapsed.device) * limits)
        # Whether an episode was under way, or counts as that, and so will not be seen whole.
        self.is_partial = np.zeros(self.size, bool) if elapsed is None else on_host(elapsed) > 0

    def _encoded(self, groups: Mapping[str, Any]) -> Tree:
        """ObservationCodec.encode_batch, in new tensors on the simulator's device."""
        codec, obs = self.codecs.observation, {}
        if codec.vectors:
            parts = (
                pick(groups, leaf.path).reshape(self.size, leaf.space.low.size).float()
                for leaf in codec.vectors
            )
            obs["vector"] = torch.cat(list(parts), 1)
        for image in codec.images:
            pixels = pick(groups, image.path).permute(image.axes).reshape(self.size, *image.shape)
            kind = torch.uint8 if image.space.dtype == np.uint8 else torch.float32
            obs[image.key] = pixels.to(kind, copy=True).contiguous()
        return obs

    def _send(self, call: Call) -> None:
        name, arguments = call
        owner = self.env if hasattr(self.env, name) else self._inner
        if not hasattr(owner, name):
            raise UsageError(f"call_envs: the simulator has no method {name!r}. Check the name.")
        with self._generators:
            getattr(owner, name)(*storable_copy(arguments))


def codecs_of(simulator: Simulator, config: Config) -> Codecs:
    """For the groups that `obs_keys` and `critic_keys` name."""
    groups = simulator.observation_space
    for option in "obs_keys", "critic_keys":
        for name in (name for name in getattr(config, option) if name not in groups.spaces):
            raise UsageError(
                f"{option} names the group {name!r}, but the simulator has: {', '.join(groups)}. "
                "Choose from those."
            )
    return Codecs.of(chosen_keys(groups, config), simulator.action_space, config)


def act(
    actor: Actor, obs: Tree, noise: Tensor | None, memory: Tensor | None, key: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`Actor.act`, for tensors. On a CPU the network reads their own memory."""
    device = next(iter(obs.values())).device
    if isinstance(actor, TorchBackend) and device.type != "cpu" and device == actor.device:
        return actor.act_on_device(obs, noise, memory, key)
    acted = actor.act(on_host(obs), on_host(noise), on_host(memory), key)
    return tuple(tree_map(lambda array: torch.from_numpy(array).to(device), acted))


def _on_cpu(leaf: Any) -> Any:
    return leaf.cpu() if torch.is_tensor(leaf) else leaf


def _as_groups(observations: Any) -> Mapping[str, Any]:
    if torch.is_tensor(observations):
        return {"policy": observations}
    if not isinstance(observations, Mapping):
        raise UsageError(
            f"The simulator's observations are a {type(observations).__name__}. They must be "
            "tensors by the names of their groups, as from rsl_rl 3 on."
        )
    return observations


def _space_of(groups: Mapping[str, Any], size: int) -> spaces.Dict:
    parts: list[tuple[str, Any]] = []
    for name, part in groups.items():
        if isinstance(part, Mapping):
            parts.append((name, _space_of(part, size)))
        elif not torch.is_tensor(part) or part.shape[:1] != (size,):
            found = list(part.shape) if torch.is_tensor(part) else f"a {type(part).__name__}"
            raise UsageError(
                f"The simulator's group {name!r} is {found}. It must be a tensor of [{size}, …]."
            )
        elif part.dtype == torch.uint8:
            parts.append((name, spaces.Box(0, 255, part.shape[1:], np.uint8)))
        else:
            parts.append((name, spaces.Box(-np.inf, np.inf, part.shape[1:])))
    return spaces.Dict(parts)
