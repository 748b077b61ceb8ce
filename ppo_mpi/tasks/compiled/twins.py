"""Twins of Gymnasium's classic-control tasks, and of version 5 of its MuJoCo tasks.

They draw from the generator as Gymnasium does, round to float32 where it does, and load its own
model files, so that one seed gives one episode in both.
"""

import math
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_mpi.tasks.compiled.env import CompiledEnv, CompiledMujocoEnv

_FALLEN = 12 * 2 * math.pi / 360
_MODELS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"


class ClassicTwin(CompiledEnv):
    # The least and the greatest states from which the trial takes a step.
    trial_states: ClassVar[tuple[tuple[float, ...], tuple[float, ...]]]

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        for i in range(len(obs)):
            obs[i] = state[i]


def _within(*bounds: float) -> Box:
    high = np.array(bounds, np.float32)
    return Box(-high, high)


def _clipped(x: float, low: float, high: float) -> float:
    return low if x < low else high if x > high else x


class CartPole(ClassicTwin):
    observation_space, action_space = _within(4.8, np.inf, 2 * _FALLEN, np.inf), Discrete(2)
    state_size = 4
    params = {"sutton_barto_reward": False}  # noqa: RUF012
    trial_states = (-2.8, -2, -0.25, -2), (2.8, 2, 0.25, 2)

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        for i in range(4):
            state[i] = -0.05 + 0.1 * rng.random()

    @staticmethod
    def advance(state: Any, action: int, params: Any, rng: Any) -> tuple[float, bool]:
        # A cart of 1 kg, and a pole of 0.1 kg whose centre is 0.5 m up, at 50 steps a second.
        sin, cos, spin = math.sin(state[2]), math.cos(state[2]), state[3]
        push = ((10.0 if action == 1 else -10.0) + 0.05 * (spin * spin) * sin) / 1.1
        tipping = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * (cos * cos) / 1.1))
        state[0] += 0.02 * state[1]
        state[1] += 0.02 * (push - 0.05 * tipping * cos / 1.1)
        state[2] += 0.02 * spin
        state[3] += 0.02 * tipping
        over = abs(state[0]) > 2.4 or abs(state[2]) > _FALLEN
        return (-1.0 if over else 0.0) if params.sutton_barto_reward else 1.0, over


class Pendulum(ClassicTwin):
    observation_space, action_space = _within(1, 1, 8), _within(2)
    state_size = 2
    params = {"g": 10.0}  # noqa: RUF012
    trial_states = (-7, -8), (7, 8)

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        state[0] = -math.pi + 2 * math.pi * rng.random()
        state[1] = -1 + 2 * rng.random()

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        angle, spin, torque = state[0], state[1], np.float32(_clipped(action[0], -2.0, 2.0))
        from_top = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_top * from_top + 0.1 * (spin * spin) + np.float32(0.001) * (torque * torque)
        spin += (3 * params.g / 2 * math.sin(angle) + np.float32(3) * torque) * 0.05
        state[1] = _clipped(spin, -8.0, 8.0)
        state[0] += state[1] * 0.05
        return -cost, False

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        obs[0], obs[1], obs[2] = math.cos(state[0]), math.sin(state[0]), state[1]


def _drive(state: Any, acceleration: float) -> None:
    state[1] = _clipped(state[1] + acceleration, -0.07, 0.07)
    state[0] = _clipped(state[0] + state[1], -1.2, 0.6)
    if state[0] == -1.2 and state[1] < 0:
        state[1] = 0


class MountainCar(ClassicTwin):
    observation_space = Box(np.array([-1.2, -0.07], "f"), np.array([0.6, 0.07], "f"))
    action_space: Any = Discrete(3)
    state_size = 2
    params = {"goal_velocity": 0.0}  # noqa: RUF012
    trial_states = (-1.2, -0.07), (0.6, 0.07)

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        state[0] = -0.6 + (0.6 - 0.4) * rng.random()

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        _drive(state, (action - 1) * 0.001 - 0.0025 * math.cos(3 * state[0]))
        return -1.0, state[0] >= 0.5 and state[1] >= params.goal_velocity


class MountainCarContinuous(MountainCar):
    action_space = _within(1)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any) -> tuple[float, bool]:
        force = float(action[0])
        _drive(state, _clipped(force, -1.0, 1.0) * 0.0015 - 0.0025 * math.cos(3 * state[0]))
        arrived = state[0] >= 0.45 and state[1] >= params.goal_velocity
        state[0], state[1] = np.float32(state[0]), np.float32(state[1])
        return (100.0 if arrived else 0.0) - 0.1 * force * force, arrived


def _swing(a: float, b: float, da: float, db: float, torque: float) -> tuple[float, float]:
    """Angular accelerations of two links of unit mass, length and inertia (Sutton and Barto)."""
    inertia, coupling = 3.5 + math.cos(b), 1.25 + 0.5 * math.cos(b)
    outer = 4.9 * math.sin(a + b)
    inner = -math.sin(b) * db * (0.5 * db + da) + 14.7 * math.sin(a) + outer
    driving = torque + coupling / inertia * inner - 0.5 * da * da * math.sin(b) - outer
    ddb = driving / (1.25 - coupling * coupling / inertia)
    return -(coupling * ddb + inner) / inertia, ddb


def _wrapped(angle: float) -> float:
    return angle if abs(angle) <= math.pi else (angle + math.pi) % (2 * math.pi) - math.pi


class Acrobot(ClassicTwin):
    observation_space, action_space = _within(1, 1, 1, 1, 4 * math.pi, 9 * math.pi), Discrete(3)
    state_size = 4
    trial_states = (-math.pi, -math.pi, -9, -14), (math.pi, math.pi, 9, 14)

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        for i in range(4):
            state[i] = np.float32(-0.1 + 0.2 * rng.random())

    @staticmethod
    def advance(state: Any, action: int, params: Any, rng: Any) -> tuple[float, bool]:
        # One Runge-Kutta step of 0.2 s: each stage looks ahead along the slope of the one before.
        a, b, da, db = state[0], state[1], state[2], state[3]
        va = vb = dda = ddb = 0.0
        for ahead, weight in (0.0, 1.0), (0.1, 2.0), (0.1, 2.0), (0.2, 1.0):
            at_a, at_b = a + ahead * va, b + ahead * vb
            va, vb = da + ahead * dda, db + ahead * ddb
            dda, ddb = _swing(at_a, at_b, va, vb, action - 1.0)
            state[0] += weight / 30 * va
            state[1] += weight / 30 * vb
            state[2] += weight / 30 * dda
            state[3] += weight / 30 * ddb
        state[0], state[1] = _wrapped(state[0]), _wrapped(state[1])
        state[2] = _clipped(state[2], -4 * math.pi, 4 * math.pi)
        state[3] = _clipped(state[3], -9 * math.pi, 9 * math.pi)
        is_up = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
        return 0.0 if is_up else -1.0, is_up

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        for i in range(2):
            obs[2 * i], obs[2 * i + 1] = math.cos(state[i]), math.sin(state[i])
            obs[4 + i] = state[2 + i]


def _features(count: int) -> Box:
    return Box(-np.inf, np.inf, (count,), np.float64)


def _params(forward: float, ctrl: float, noise: float, **more: Any) -> dict[str, Any]:
    weights = {"forward_reward_weight": forward, "ctrl_cost_weight": ctrl}
    return weights | {"reset_noise_scale": noise} | more


def _shake(values: Any, scale: float, rng: Any) -> None:
    for i in range(len(values)):
        values[i] += -scale + 2 * scale * rng.random()


def _start_uniform(state: Any, params: Any, rng: Any) -> None:
    _shake(state.qpos, params.reset_noise_scale, rng)
    _shake(state.qvel, params.reset_noise_scale, rng)


def _start_normal(state: Any, params: Any, rng: Any) -> None:
    _shake(state.qpos, params.reset_noise_scale, rng)
    for i in range(len(state.qvel)):
        state.qvel[i] = params.reset_noise_scale * rng.standard_normal()


def _simulate(state: Any, action: Any, steps: int, params: Any) -> float:
    """Returns the cost of the action."""
    effort = 0.0
    for i in range(len(action)):
        state.ctrl[i] = action[i]
        effort += state.ctrl[i] * state.ctrl[i]
    state.step(steps)
    return params.ctrl_cost_weight * effort


def _forward(state: Any, moved: float, seconds: float, cost: float, params: Any, info: Any) -> Any:
    """Fills `info`, and returns the reward for having `moved`. `cost` is the action's."""
    info[0], info[1] = state.qpos[0], moved / seconds
    info[2], info[3] = params.forward_reward_weight * moved / seconds, -cost
    return info[2]


def _run(state: Any, action: Any, steps: int, seconds: float, params: Any, info: Any) -> float:
    """The reward for the speed along the first joint, less the cost of the action."""
    before = state.qpos[0]
    cost = _simulate(state, action, steps, params)
    return _forward(state, state.qpos[0] - before, seconds, cost, params, info) - cost


def _outcome(reward: float, is_healthy: bool, params: Any) -> tuple[float, bool]:
    bonus = params.healthy_reward if is_healthy else 0.0
    return reward + bonus, params.terminate_when_unhealthy and not is_healthy


def _put(obs: Any, at: int, values: Any, first: int, bound: float) -> int:
    """Write the values from `first` on, clipped to ± `bound`. Returns where they end."""
    for i in range(first, values.size):
        x = values.flat[i]
        obs[at + i - first] = -bound if x < -bound else bound if x > bound else x
    return at + values.size - first


def _put_joints(obs: Any, state: Any, hidden: int, fastest: float) -> int:
    return _put(obs, _put(obs, 0, state.qpos, hidden, math.inf), state.qvel, 0, fastest)


def _contact_squares(state: Any, bound: float) -> float:
    total = 0.0
    for force in state.cfrc_ext.flat:
        total += min(force * force, bound * bound)
    return total


def _centre_of_mass(state: Any) -> float:
    moment = mass = 0.0
    for body in range(len(state.body_mass)):
        moment += state.body_mass[body] * state.xipos[body, 0]
        mass += state.body_mass[body]
    return moment / mass


class MujocoTwin(CompiledMujocoEnv):
    info_names = "x_position", "x_velocity", "reward_forward", "reward_ctrl"


class HalfCheetah(MujocoTwin):
    model_path, observation_space = _MODELS / "half_cheetah.xml", _features(17)
    params = _params(1.0, 0.1, 0.1)
    start = staticmethod(_start_normal)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any, info: Any) -> tuple[float, bool]:
        return _run(state, action, 5, 0.05, params, info), False

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put_joints(obs, state, 1, math.inf)


class Swimmer(MujocoTwin):
    model_path, observation_space = _MODELS / "swimmer.xml", _features(8)
    params = _params(1.0, 1e-4, 0.1)
    start = staticmethod(_start_uniform)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any, info: Any) -> tuple[float, bool]:
        return _run(state, action, 4, 0.04, params, info), False

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put_joints(obs, state, 2, math.inf)


class Walker2d(MujocoTwin):
    model_path, observation_space = _MODELS / "walker2d_v5.xml", _features(17)
    params = _params(1.0, 1e-3, 5e-3, healthy_reward=1.0, terminate_when_unhealthy=True)
    start = staticmethod(_start_uniform)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any, info: Any) -> tuple[float, bool]:
        reward = _run(state, action, 4, 0.008, params, info)
        return _outcome(reward, 0.8 < state.qpos[1] < 2 and abs(state.qpos[2]) < 1, params)

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put_joints(obs, state, 1, 10.0)


class Hopper(Walker2d):
    model_path, observation_space = _MODELS / "hopper.xml", _features(11)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any, info: Any) -> tuple[float, bool]:
        reward = _run(state, action, 4, 0.008, params, info)
        is_healthy = 0.7 < state.qpos[1] < math.inf and abs(state.qpos[2]) < 0.2
        for i in range(len(state.qvel)):
            is_healthy &= abs(state.qvel[i]) < 100 and (i < 2 or abs(state.qpos[i]) < 100)
        return _outcome(reward, is_healthy, params)


class Ant(MujocoTwin):
    model_path, observation_space = _MODELS / "ant.xml", _features(105)
    params = _params(
        1.0, 0.5, 0.1, contact_cost_weight=5e-4, healthy_reward=1.0, terminate_when_unhealthy=True
    )
    start = staticmethod(_start_normal)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any, info: Any) -> tuple[float, bool]:
        before = state.xpos[1, 0]
        cost = _simulate(state, action, 5, params)
        reward = _forward(state, state.xpos[1, 0] - before, 0.05, cost, params, info)
        cost += params.contact_cost_weight * _contact_squares(state, 1.0)
        return _outcome(reward - cost, 0.2 <= state.qpos[2] <= 1, params)

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        _put(obs, _put_joints(obs, state, 2, math.inf), state.cfrc_ext, 6, 1.0)


class Humanoid(MujocoTwin):
    model_path, observation_space = _MODELS / "humanoid.xml", _features(348)
    params = _params(
        1.25, 0.1, 0.01, contact_cost_weight=5e-7, healthy_reward=5.0, terminate_when_unhealthy=True
    )
    start = staticmethod(_start_uniform)

    @staticmethod
    def advance(state: Any, action: Any, params: Any, rng: Any, info: Any) -> tuple[float, bool]:
        before = _centre_of_mass(state)
        cost = _simulate(state, action, 5, params)
        reward = _forward(state, _centre_of_mass(state) - before, 0.015, cost, params, info)
        cost += min(params.contact_cost_weight * _contact_squares(state, math.inf), 10.0)
        return _outcome(reward - cost, 1 < state.qpos[2] < 2, params)

    @staticmethod
    def observe(state: Any, params: Any, obs: Any) -> None:
        # The world's row of each array is left out, and so are the forces on the free joint.
        at = _put(obs, _put_joints(obs, state, 2, math.inf), state.cinert, 10, math.inf)
        at = _put(obs, at, state.cvel, 6, math.inf)
        at = _put(obs, at, state.qfrc_actuator, 6, math.inf)
        _put(obs, at, state.cfrc_ext, 6, math.inf)


_CLASSIC, _MUJOCO = "gymnasium.envs.classic_control", "gymnasium.envs.mujoco"
# By the entry point of Gymnasium's task.
TWINS: dict[str, type[CompiledEnv]] = {
    f"{_CLASSIC}.cartpole:CartPoleEnv": CartPole,
    f"{_CLASSIC}.pendulum:PendulumEnv": Pendulum,
    f"{_CLASSIC}.acrobot:AcrobotEnv": Acrobot,
    f"{_CLASSIC}.mountain_car:MountainCarEnv": MountainCar,
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": MountainCarContinuous,
    f"{_MUJOCO}.half_cheetah_v5:HalfCheetahEnv": HalfCheetah,
    f"{_MUJOCO}.hopper_v5:HopperEnv": Hopper,
    f"{_MUJOCO}.walker2d_v5:Walker2dEnv": Walker2d,
    f"{_MUJOCO}.ant_v5:AntEnv": Ant,
    f"{_MUJOCO}.humanoid_v5:HumanoidEnv": Humanoid,
    f"{_MUJOCO}.swimmer_v5:SwimmerEnv": Swimmer,
}
