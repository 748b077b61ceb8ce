"""Play a simulator with no wait for its device, which keeps the observations and the actions.

When the rollout is over, a few numbers of each step come to the host in one copy. From those the
episodes and the advantages are found as for any other task.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import Tree, on_host, tree_map
from ppo_mpi.config.plan import row_samples
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.learn.rollout import Rollout, Tails
from ppo_mpi.nets.torch_backend import download
from ppo_mpi.tasks.gym.collector import EnvCollector, Recording
from ppo_mpi.tasks.gym.group import DIVERGED
from ppo_mpi.tasks.tensors.simulator import Simulator, act


class Logged(dict[str, Any]):
    """For each entry of `extras["log"]`, the sum and the count of its numbers."""

    def __add__(self, other: "Logged") -> "Logged":
        return Logged({name: self.get(name, 0) + other.get(name, 0) for name in self | other})


class _Steps:
    """What was played, as lists by step. `obs` has one more."""

    def __init__(self, first: Tree) -> None:
        self.obs = [first]
        self.actions: list[Tensor] = []
        # [5, envs]: logp, value, reward, done and time-out.
        self.figures: list[Tensor] = []
        # As each step began.
        self.memories: list[Tensor] = []
        self.infos: list[dict[str, Tensor]] = []
        self.logs: dict[str, list[Any]] = defaultdict(list)

    def note(self, extras: Mapping[str, Any], keys: tuple[str, ...], size: int) -> None:
        """In copies."""
        parts = (part for key in ("log", "episode") if (part := extras.get(key)) is not None)
        for name, value in {str(k): v for part in parts for k, v in part.items()}.items():
            if torch.is_tensor(value) and not value.is_cpu:
                self.logs[name] += [value.float().nanmean()] if value.numel() else []
                continue
            try:
                values = np.asarray(on_host(value), float)
                values = values[~np.isnan(values)]
                self.logs[name] += [values.mean()] if values.size else []
            except (TypeError, ValueError):
                log.warning(f"The simulator logs {name!r}, which is no number, and is left out.")
        self.infos.append({})
        for key in (key for key in keys if key in extras):
            if not torch.is_tensor(value := extras[key]) or value.shape[:1] != (size,):
                raise UsageError(
                    f"info_keys names {key!r}, which must be a tensor of [{size}, …] in the "
                    "simulator's extras. Leave it out."
                )
            self.infos[-1][key] = value.to(torch.float32, copy=True)


@dataclass
class SimulatorCollector(EnvCollector):
    """Of one shard. Its `envs` is a Simulator."""

    def _play(self, noise: np.ndarray, memory: np.ndarray | None, key: int) -> Recording:
        simulator: Simulator = self.envs  # type: ignore[assignment]
        draws, state = tree_map(lambda a: torch.from_numpy(a).to(simulator.device), (noise, memory))
        played, in_env = _Steps(simulator.obs), 0.0
        for t in range(len(noise)):
            played.memories += [] if state is None else [state]
            action, logp, value, state = act(self.actor, simulator.obs, draws[t], state, key + t)
            began = perf_counter()
            try:
                figures, extras = simulator.step(action)
            except Exception:
                _raise_fault(simulator, played, [*played.actions, action], pending=1)
                raise
            in_env += perf_counter() - began
            self.pulse.beats += 1
            played.obs.append(simulator.obs)
            played.actions.append(action)
            played.figures.append(torch.cat([logp[None], value[None], figures]))
            played.note(extras, self.config.info_keys, simulator.size)
            state = None if state is None else state * (figures[1, :, None] == 0)
        return self._recording(simulator, played, state, in_env)

    def _recording(
        self, simulator: Simulator, played: _Steps, state: Tensor | None, in_env: float
    ) -> Recording:
        length, chunk = len(played.actions), row_samples(self.config)

        def by_env(*steps: Tensor) -> Tensor:
            return torch.stack([*steps, *[torch.zeros_like(steps[0])] * (-length % chunk)], 1)

        obs, action = tree_map(by_env, *played.obs[:-1]), by_env(*played.actions)
        floats = [
            x for x in (action, *obs.values(), *played.obs[-1].values()) if x.is_floating_point()
        ]
        infos = {key: found for info in played.infos for key, found in info.items()}
        host = _downloaded(
            {
                "figures": by_env(*played.figures),
                "finite": torch.stack([x.isfinite().all() for x in floats]).float(),
                "info": {
                    key: by_env(*(info.get(key, 0 * like) for info in played.infos))
                    for key, like in infos.items()
                },
                "logs": dict(played.logs),
                "memories": None if state is None else by_env(*played.memories),
                "state": state,
            }
        )
        logp, value, reward, done, time_out = host["figures"].swapaxes(1, 2)
        if not (host["finite"].all() and np.isfinite(reward).all()):
            _raise_fault(simulator, played, played.actions)
        logs = {n: np.array(own, float) for n, own in host["logs"].items()}
        self._logged = Logged(
            {n: np.array([np.nansum(own), np.sum(~np.isnan(own))]) for n, own in logs.items()}
        )

        truncated, valid = (done != 0) & (time_out != 0), np.zeros(done.shape, bool)
        terminated, valid[:, :length] = (done != 0) & ~truncated, True
        steps = {"obs": obs, "action": action}
        steps = on_host(steps) if self._is_on_host else steps
        steps |= {"logp": logp, "value": value, "reward": reward.astype(float)}
        if self.config.step_info_keys:
            steps["info"] = {key: array.astype(float) for key, array in host["info"].items()}
        # An episode's last observation is lost, so as in rsl_rl the one before stands in for it.
        ends = (done != 0 if self.config.has_rollout_hook else truncated).nonzero()
        memories = host["memories"]
        finals = tree_map(lambda array: array[ends], (steps["obs"], memories))
        return Recording(
            steps=steps | {"terminated": terminated},
            truncated=truncated,
            valid=valid,
            finals=Tails(self.actor, ends[0] * done.shape[1] + ends[1], *finals),
            games=_games(simulator.is_partial, terminated, truncated, host["info"]),
            last_memory=host["state"],
            memory_starts=None if memories is None else memories[:, ::chunk],
            seconds_in_env=in_env,
        )

    @property
    def _is_on_host(self) -> bool:
        """These features read the steps as arrays, which on a GPU takes a copy of them all."""
        plan = self.state.plan
        reuses = plan.replay_iterations > 1 or plan.has_auxiliary_phase
        return plan.device == "cpu" or plan.has_rollout_hook or reuses or plan.novelty > 0

    def _present(self) -> Tree:
        return on_host(self.envs.obs) if self._is_on_host else self.envs.obs

    def _extra(self, rollout: Rollout) -> Logged:
        return self._logged


def _downloaded(tree: Tree) -> Tree:
    """With arrays for its float32 tensors, by one wait."""
    tensors: list[Tensor] = []
    tree_map(lambda leaf: tensors.append(leaf) if torch.is_tensor(leaf) else None, tree)
    arrays = iter(download(tensors))
    return tree_map(lambda leaf: next(arrays) if torch.is_tensor(leaf) else leaf, tree)


def _games(
    is_partial: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Tree
) -> list[tuple[int, int, Mapping[str, Any] | None]]:
    """As a Recording has them. A first episode whose time ran out early is not reported."""
    games: list[tuple[int, int, Mapping[str, Any] | None]] = []
    for t, env in np.argwhere((terminated | truncated).T).tolist():
        is_cut, is_partial[env] = is_partial[env] and truncated[env, t], False
        games.append((t, env, None if is_cut else {key: a[env, t] for key, a in info.items()}))
    return games


def _raise_fault(
    simulator: Simulator, played: _Steps, actions: list[Tensor], pending: int = 0
) -> None:
    """For the first value that is not finite, if there is one. `pending` steps gave no result."""
    for t, action in enumerate(actions):
        if not action.isfinite().all():
            raise TrainingError(DIVERGED)
        if t < len(played.figures):
            reward, ago = on_host(played.figures[t][2]), len(played.figures) + pending - 1 - t
            if fault := simulator.fault_in(played.obs[t + 1], reward, ago):
                raise fault
