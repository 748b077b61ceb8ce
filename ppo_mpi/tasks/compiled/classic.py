"""Twins of Gymnasium's classic-control tasks.

They draw from the generator as Gymnasium does, and round to float32 where it does, so that one seed
gives one episode in both.
"""

import math
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete

from ppo_mpi.tasks.compiled.env import CompiledEnv

_FALLEN = 12 * 2 * math.pi / 360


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
