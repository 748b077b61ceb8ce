"""The usual task: an actor-critic in Gymnasium environments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ppo_mpi.backends.choice import choose_backend, make_backend
from ppo_mpi.batch.plan import Plan, row_samples
from ppo_mpi.config import Config
from ppo_mpi.envs.group import EnvGroup, Seeds
from ppo_mpi.envs.source import EnvSource
from ppo_mpi.functional.moments import merge_moments
from ppo_mpi.functional.streams import stream
from ppo_mpi.models.mlp import MlpLayout
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.models.user_modules import UserModules
from ppo_mpi.options.naming import name_of
from ppo_mpi.parallel.world import World
from ppo_mpi.state import PolicyState, RunState
from ppo_mpi.storage.names import BEST_POLICY, POLICY
from ppo_mpi.tasks.gym.collector import EnvCollector
from ppo_mpi.tasks.gym.player import StepPlayer
from ppo_mpi.tasks.gym.warm_start import warm_start
from ppo_mpi.tasks.hooks import RolloutHooks
from ppo_mpi.tasks.play import play_episodes
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tasks.ram import available_bytes, check_fits, typical_growth
from ppo_mpi.tasks.rollout import Report, envs_of_shard

# Beside its observation and action, a step holds about this many bytes of scalars at the peak.
_SCALAR_BYTES = 160
_ENVS_MEASURED = 5


class EnvTask:
    def __init__(
        self, config: Config, state: RunState, world: World, warn: Callable[[str], None]
    ) -> None:
        self.config, self._state, self._world = config, state, world
        self.collectors: list[EnvCollector] = []
        self._groups: list[EnvGroup] = []
        self._available, self._env_bytes = available_bytes(), 0
        self._best: StoredPolicy | None = None
        self._source = EnvSource(config, state.plan.num_envs // config.shards, warn)
        try:
            self._build(warn)
        except BaseException:
            self.close()
            raise

    def _build(self, warn: Callable[[str], None]) -> None:
        config, state, world, source = self.config, self._state, self._world, self._source
        self._spec = ModelSpec(config, source.codecs)
        name, self.why_this_backend = choose_backend(self._spec)
        if source.vector == "sync":
            ahead = min(_ENVS_MEASURED, state.plan.num_envs // config.shards - 1)
            self._env_bytes = typical_growth(source.make_ahead, ahead)
        self.check_memory(state.plan)
        seeds = Seeds(config.seed, "env", state.generation)
        shards = world.shards_of(config.shards)
        indices = [envs_of_shard(shard, config.shards, state.plan.num_envs) for shard in shards]
        for own in indices:
            self._groups.append(source.group(own, seeds))
        self.config = replace(config, backend=name, vector=source.vector)
        self._spec = ModelSpec(self.config, source.codecs, "mask" in self._groups[0].obs)
        self._backend = backend = make_backend(name, self._spec, world.host_rank)
        users = UserModules.of(config, backend.module if self._spec.network.has_user_code else None)
        self.policy = PolicyState(backend, backend if config.normalize_obs else None, users)
        hooks = RolloutHooks(config, state, self.policy)
        for notice in backend.notices if state.iteration == 0 else ():
            warn(notice)
        for shard, own, envs in zip(shards, indices, self._groups, strict=True):
            envs.keeps_every_final = config.has_rollout_hook
            player = StepPlayer(
                envs, backend, source.codecs.action, row_samples(config), world.pulse
            )
            rng = stream(config.seed, "actions", state.generation, shard)
            self.collectors.append(
                EnvCollector(player, backend, own, source.codecs, config, state, hooks, rng, warn)
            )
        self.title = f"{name_of(config.env)} ({source.vector} environments)"

    def check_memory(self, plan: Plan) -> None:
        config, codecs, world = self.config, self._spec.codecs, self._world
        step = codecs.observation.row_bytes + 16 * codecs.action.width + codecs.action.logits
        copies = 1 + (4 * config.replay_iterations if config.replay_iterations > 1 else 0)
        copies += 2 * plan.phase_iterations if config.has_auxiliary_phase else 0
        envs = plan.num_envs * world.host_size / world.size
        what, remedy = f"num_envs={plan.num_envs}", "Lower it, or use more hosts."
        check_fits(what, envs * self._env_bytes, self._available, remedy)
        check_fits(
            f"The rollout (num_envs={plan.num_envs} × rollout_steps={plan.rollout_steps})",
            envs * (self._env_bytes + plan.rollout_steps * (step + _SCALAR_BYTES) * copies),
            self._available,
            "Lower either, keep fewer rollouts for reuse, or use more hosts.",
        )
        if not config.model:
            vectors = 8 * world.host_size + 2 * config.shards * world.host_size / world.size
            needed = 4 * MlpLayout(self._spec).size * vectors
            what = f"A network with hidden={list(config.hidden)}"
            check_fits(what, needed, self._available, "Make it smaller.")

    def begin(self) -> None:
        path, world = self.config.warm_start, self._world
        if path:
            stored = world.broadcast(world.on_root(lambda: StoredPolicy.read(Path(path))))
            assert stored
            world.together(partial(warm_start, stored, self._spec, self.policy))

    def end_iteration(self, report: Report) -> dict[str, Any]:
        config, state = self.config, self._state
        # Only now, so that every epoch scored the data as it was collected.
        self.policy.set_observations(merge_moments([self.policy.observations, report.observations]))
        terms, steps = report.reward_terms or {}, max(1, report.env_steps)
        columns: dict[str, Any] = {name: total / steps for name, total in terms.items()}
        if not state.passed_multiple_of(config.eval_every):
            return columns | ({"eval_return": None} if config.eval_every else {})
        seeds, count = Seeds(config.seed, "evaluation"), config.eval_episodes
        episodes = play_episodes(self._source, self._backend, seeds, count, self._world)
        return columns | {"eval_return": sum(episode.total for episode in episodes) / count}

    def log_rows(self) -> list[tuple[str, dict[str, Any]]]:
        return []

    def remember_as_best(self) -> None:
        self._best = self.snapshot()

    def save_policy(self, folder: Path) -> None:
        latest = self.snapshot()
        latest.write(folder / POLICY)
        if self._best or self._state.best_return is None:
            (self._best or latest).write(folder / BEST_POLICY)
            self._best = None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        self.collectors.clear()
        while self._groups:
            self._groups.pop().close()
        self._source.close()

    def snapshot(self) -> StoredPolicy:
        tensors = {name: array.copy() for name, array in self._backend.tensors().items()}
        moments = self.policy.observations, self.policy.returns
        return StoredPolicy(tensors, self._spec.stored, *moments)
