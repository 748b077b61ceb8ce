"""Hold compiled environments to the plain code, on steps of the run's own rollouts.

Which steps depends on the seed, the iteration and the rollouts alone, so it is the same on any rank
count and after a resume.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ppo_mpi.base.streams import stream
from ppo_mpi.base.trees import Tree
from ppo_mpi.config.plan import steps_to_collect
from ppo_mpi.learn.state import RunState
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.compiled import marks
from ppo_mpi.tasks.compiled.group import CompiledEnvs, Fault
from ppo_mpi.tasks.compiled.kernel import TERMINATED, TRUNCATED, Record
from ppo_mpi.tasks.compiled.plain import Moment, Original, go_to, moment_of

# A step of the rollout, and an environment's index.
Place = tuple[int, int]
# A group, a position in it, that environment as the rollout began, and its actions.
Track = tuple[CompiledEnvs, int, Moment, np.ndarray]
# A reason to leave, the environments' settings, where each case first came up, the largest reward.
Findings = tuple[str | None, set[Any], dict[int, Place], float]

# A case is audited in this many of the rollouts in which it comes up.
_TIMES_A_CASE = 3
# A sample has this many steps of each environment in it: of 8 at first, and then of 2.
_STEPS, _ENVS_AT_FIRST, _ENVS_LATER = 8, 8, 2
_STEPS_AFTER_A_CALL, _LONGEST_PAUSE = 4, 256
# Python computes in float32 where an action meets a plain number, and Numba in float64.
_TOLERANCE = 1e-5
# For all but its reward: one step of a simulation's contacts magnifies that some hundred times.
_TOLERANCE_IN_MUJOCO = 1e-3
# Of a saved state. What MuJoCo derives from these holds its solver's noise.
_CARRIED = "state", "extra", "qpos", "qvel", "act", "mocap_pos", "mocap_quat", "body_mass"


class Audit:
    """Of one rank's groups. `original` makes the plain environment, if they hold twins."""

    def __init__(
        self,
        groups: list[CompiledEnvs],
        original: Callable[[], Any] | None,
        world: World,
        state: RunState,
    ) -> None:
        self._groups, self._world, self._state = groups, world, state
        self._code, self._watch = groups[0].loop.name, groups[0].loop.functions.watch
        self._words = groups[0].loop.functions.words
        self.original = Original(original().unwrapped) if original else None
        if self.original:
            self.original.reset(seed=0)
            self._watch.add_class(type(self.original.unwrapped))
        # How often each case has been audited, and the run's count of calls at the latest audit.
        self._times, self._calls = Counter[int](), 0

    def play(
        self, plays: Sequence[Callable[[], Tree]], starts: list[dict[str, Any]], steps: int
    ) -> str | None:
        """Collective. Play each group's rollout; returns why they must be redone in Python, if so.

        `starts` has the groups' states, and each of `plays` returns its steps.
        """
        played: list[Tree] = []
        found: list[Findings] = []
        changed = self._watch.changed()
        reason = changed and f"{changed} has changed since it was compiled"
        for envs, play, start in zip(self._groups, plays, starts, strict=True):
            marks.clear(self._words)
            try:
                played += [] if reason else [play()]
            except Fault as fault:
                reason = f"compiled, it gave {fault}"
            firsts = self._first_places(envs, start["clock"])
            largest = 0.0 if reason else float(abs(played[-1]["reward"]).max())
            found.append((reason, envs.settings, firsts, largest))
        reason, settings, firsts, largest = self._world.reduce(_merged(found), _merged)
        if len(settings) > 1:
            return "its instances differ in params or max_episode_steps"
        if reason or not (places := {*firsts.values(), *self._sample(steps)}):
            return reason
        self._times.update(firsts.keys())
        self._calls = len(self._state.calls)
        tracks = self._tracks(places, starts, played)
        differences = (self._difference(*track, largest) for track in tracks)
        return self._world.reduce(_first(differences), _first)

    def state_dict(self) -> dict[str, Any]:
        return {"code": self._code, "times": dict(self._times), "calls": self._calls}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("code") == self._code:  # code that has been edited starts afresh
            self._times, self._calls = Counter(state["times"]), state["calls"]

    def _first_places(self, envs: CompiledEnvs, clock: int) -> dict[int, Place]:
        firsts = {}
        for case, moment in marks.earliest(self._words).items():
            if self._times[case] < _TIMES_A_CASE:
                step, position = divmod(moment, len(envs.indices))
                firsts[case] = step - clock, envs.indices[position]
        return firsts

    def _sample(self, steps: int) -> list[Place]:
        """At first, in iterations 4, 16, 64 and every 256th, in the last, and after a call."""
        state, plan = self._state, self._state.plan
        is_last = not steps_to_collect(plan, state.env_steps + steps * plan.num_envs)
        is_time = state.iteration in (4, 16, 64) or state.iteration % _LONGEST_PAUSE == 0
        if self._times and not (is_last or is_time):
            index, is_called = state.iteration % plan.num_envs, self._calls != len(state.calls)
            return [(t, index) for t in range(min(steps, _STEPS_AFTER_A_CALL)) if is_called]
        rng = stream(plan.seed, "audit", state.iteration)
        indices = rng.permutation(plan.num_envs)[: _ENVS_LATER if self._times else _ENVS_AT_FIRST]
        return [(t, i) for i in indices.tolist() for t in rng.permutation(steps)[:_STEPS].tolist()]

    def _tracks(
        self, places: set[Place], starts: list[dict[str, Any]], played: list[Tree]
    ) -> Iterator[tuple[Track, list[int]]]:
        """This rank's tracks that have any of `places`, each with those steps."""
        steps_of = defaultdict(list)
        for step, index in sorted(places):
            steps_of[index].append(step)
        for envs, start, own in zip(self._groups, starts, played, strict=True):
            for position, index in enumerate(envs.indices):
                if steps := steps_of.get(index):
                    actions = own["action"][position, : steps[-1] + 1]
                    yield (envs, position, start["episodes"][position], actions), steps

    def _difference(self, track: Track, steps: list[int], largest_reward: float) -> str | None:
        """Replay one track, and take each of `steps` both ways from the same state.

        Rounding then has no time to grow, however chaotic the environment is.
        """
        envs, position, start, chosen = track
        env, record, take = envs.replay(position, chosen)
        plain, decoded = self.original or env, envs.codecs.action.decode_each(chosen)
        end, done, pairs = moment_of(env), 0, defaultdict(list)
        keys = [key for key in self._state.plan.info_keys if key in env.info_names]
        go_to(env, start)
        for step in steps:
            if step > done:
                take(done, step)
            before, done = moment_of(env), step + 1
            take(step, done)
            after = moment_of(env)
            go_to(plain, before)
            try:
                theirs = _plain_step(
                    plain, decoded[step], record.ending[step, 0] == TRUNCATED, keys
                )
            except Exception as error:
                return f"in Python it raised {error!r}"
            saved, generator = moment_of(plain)
            if generator != after[1]:
                return "compiled, it drew other random numbers than in Python"
            theirs |= {name: saved[name] for name in _CARRIED if name in saved}
            ours = _compiled_step(record, step) | after[0]
            ours |= {f"info[{key!r}]": x for key, x in envs.named(record.info[step]).items()}
            for name, value in theirs.items():
                pairs[name].append((ours[name].ravel(), np.asarray(value).ravel()))
            go_to(env, after)
            self._world.pulse.beats += 1
        go_to(env, end)
        tolerance = _TOLERANCE_IN_MUJOCO if "qpos" in pairs else _TOLERANCE
        in_reward = _unequal("reward", pairs.pop("reward"), _TOLERANCE, largest_reward)
        return in_reward or _first(_unequal(name, own, tolerance) for name, own in pairs.items())


def _plain_step(env: Any, action: Any, is_out_of_time: bool, keys: list[str]) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        obs, reward, terminated, _, info = env.step(action)
        found = {"reward": reward, "termination": terminated}
        found |= {f"info[{key!r}]": info[key] for key in keys}
        if terminated or is_out_of_time:
            found["last observation"], obs = obs, env.reset()[0]
        mask = {"mask": env.action_masks()} if hasattr(env, "action_masks") else {}
    return found | {"observation": obs} | mask


def _compiled_step(record: Record, step: int) -> dict[str, Any]:
    return {
        "reward": record.reward[step],
        "termination": record.ending[step] == TERMINATED,
        "last observation": record.final_obs[step],
        "observation": record.obs[step + 1],
        "mask": record.mask[step + 1],
    }


def _unequal(name: str, steps: list[Any], tolerance: float, size: float = 0) -> str | None:
    """`steps` has both sides' values. One near 0 may be a difference of larger ones, of `size`."""
    pairs = np.array(steps, float)
    ours, theirs = pairs[:, 0], pairs[:, 1]
    if (ours == theirs).all():
        return None
    floor = tolerance * min(np.nanmax(abs(pairs), initial=size), 1)
    for at in np.argwhere(~np.isclose(ours, theirs, tolerance, floor, equal_nan=True)):
        return f"compiled, its {name} had {ours[*at]:.7g} where Python's had {theirs[*at]:.7g}"
    return None


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _merged(parts: list[Findings]) -> Findings:
    reasons, settings, places, rewards = zip(*parts, strict=True)
    firsts: dict[int, Place] = {}
    for case, place in (item for own in places for item in own.items()):
        firsts[case] = min(place, firsts.get(case, place))
    return _first(reasons), set().union(*settings), firsts, max(rewards)
