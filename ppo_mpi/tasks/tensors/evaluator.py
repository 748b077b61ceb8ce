"""Evaluate a policy in a simulator, with all episodes side by side."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ppo_mpi.base.messages import log
from ppo_mpi.base.streams import stream
from ppo_mpi.base.trees import on_host, tree_map
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Actor
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.torch_backend import seeded
from ppo_mpi.parallel.world import Pulse, World
from ppo_mpi.tasks.backends import choose_backend, make_backend
from ppo_mpi.tasks.evaluation import OpenVideo, Result, Rules
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.policy_file import StoredPolicy, check_spaces
from ppo_mpi.tasks.tensors.simulator import Maker, Simulator, act, codecs_of


@dataclass(frozen=True)
class SimulatorEvaluator:
    maker: Maker
    spec: ModelSpec
    actor: Actor
    rules: Rules
    pulse: Pulse

    def batches(self) -> Sequence[range]:
        return [range(self.rules.episodes)]

    @contextmanager
    def simulator(self) -> Iterator[Simulator]:
        """A new one, in which the policy can play."""
        rules, codecs = self.rules, self.spec.codecs
        # It seeds the GPU's generator, which training's simulators draw from too.
        with (
            seeded(0, self.maker.device),
            closing(Simulator(self.maker, rules.episodes, Seeds(rules.seed, rules.purpose))) as own,
        ):
            check_spaces(codecs, codecs_of(own, self.spec.config), self.maker.name)
            own.read(codecs)
            if rules.calls:
                own.begin_again(rules.calls)
            yield own

    def play(self, batch: range) -> list[Result]:
        """A simulator with fewer environments than episodes plays several in each.

        It cannot reset just one, so what is under way or was cut off runs on, uncounted.
        """
        rules, key = self.rules, Seeds(self.rules.seed, self.rules.purpose).of(0)
        rng, results = stream(key, "played actions"), dict[int, Result]()
        with self.simulator() as simulator:
            size = simulator.size
            numbers, counts = np.arange(size), ~simulator.is_partial
            limits = simulator.time_limits
            patience = np.where(limits <= Config.eval_max_steps, limits, 0).clip(rules.max_steps)
            totals, lengths = np.zeros(size), np.zeros(size, int)

            def placed(array: np.ndarray | None) -> Any:
                return tree_map(lambda a: torch.from_numpy(a).to(simulator.device), array)

            memory = placed(self.actor.initial_memory(size))
            while len(results) < len(batch):
                noise = self.spec.codecs.action.noise(rng, 1, size)[0] if rules.stochastic else None
                key += 1
                action, _, _, memory = act(self.actor, simulator.obs, placed(noise), memory, key)
                figures = simulator.step(action).figures
                reward, done, _ = on_host(figures)
                if fault := simulator.fault_in(simulator.obs, reward):
                    raise fault
                memory = None if memory is None else memory * (figures[1, :, None] == 0)
                totals, lengths = totals + reward, lengths + 1
                self.pulse.beats += 1
                is_over = (done != 0) | (lengths >= np.where(counts, rules.max_steps, patience))
                for env in (is_over & (numbers < len(batch))).nonzero()[0].tolist():
                    if counts[env]:
                        result = Result(totals.item(env), lengths.item(env), bool(done[env]))
                        results[numbers.item(env)] = result
                        numbers[env] += size
                    elif not done[env]:
                        log.warning(
                            f"An episode has not ended in {lengths[env]:,} further steps, so the "
                            "next that is scored begins where it stands. Give the simulator as "
                            f"many environments as episodes, {len(batch)}, and a reset method."
                        )
                    counts[env], totals[env], lengths[env] = done[env] or not counts[env], 0, 0
        return [results[number] for number in batch]

    def figures(self, results: list[Result]) -> dict[str, Any]:
        return {}

    def record(self, open_video: OpenVideo) -> None:
        raise UsageError("A simulator's interface has no pictures. Leave out --video.")


@contextmanager
def stored_simulator_evaluator(
    stored: StoredPolicy, spec: ModelSpec, rules: Rules, world: World
) -> Iterator[SimulatorEvaluator]:
    """Collective."""

    def load() -> SimulatorEvaluator:
        stored.load_into(backend := make_backend(choose_backend(spec)[0], spec))
        maker = Maker(spec.config, torch.device("cpu"))
        return SimulatorEvaluator(maker, spec, backend, rules, world.pulse)

    yield world.together(load)
