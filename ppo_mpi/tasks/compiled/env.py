"""An environment written as three functions, which run as they are or compiled.

Its state is an array, or a MuJoCo simulation.
"""

import ctypes
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import getattr_static, isfunction
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_mpi.errors import UsageError, did_you_mean, import_extra
from ppo_mpi.nets.codecs import ActionCodec

_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "start": ("state", "params", "rng"),
    "advance": ("state", "action", "params", "rng"),
    "observe": ("state", "params", "obs"),
    "legal": ("state", "params", "mask"),
}
# Compiled code would not call a subclass's own.
NOT_COMPILED = "reset", "step", "action_masks"
_KINDS = {"b": "True or False", "i": "a whole number", "f": "a number"}
# Those arrays of mjData that keep their address and size.
_OF_DATA = """qpos qvel act ctrl qacc qfrc_applied xfrc_applied mocap_pos mocap_quat sensordata
    xpos xquat xmat xipos geom_xpos site_xpos site_xmat subtree_com cinert cvel cacc cfrc_int
    cfrc_ext qfrc_actuator actuator_force ten_length ten_velocity""".split()  # noqa: SIM905
_OF_MODEL = "qpos0", "body_mass", "geom_friction", "dof_damping"
# After the addresses of the model and the data, `handles` has those of these functions.
MUJOCO_FUNCTIONS = "step forward resetData rnePostConstraint setConst makeData deleteData".split()  # noqa: SIM905


class CompiledEnv(gym.Env):
    """Give a subclass its spaces, `state_size`, and these static methods, in Numba's Python:

    start(state, params, rng)             begin an episode; `state` arrives as zeros
    advance(state, action, params, rng)   take a step, and return (reward, terminated)
    observe(state, params, obs)           fill `obs`, which arrives as zeros
    legal(state, params, mask)            optional: set the entries of the legal actions

    With `info_names`, `advance` takes a fifth argument, `info`: zeros, one for each name, to fill.

    An instance is an ordinary Gymnasium environment, which runs them uncompiled.
    """

    state_size: int = 0
    max_episode_steps: int | None = None
    # Numbers and arrays that all environments share. Keyword arguments override them.
    params: Mapping[str, Any] = {}
    info_names: Sequence[str] = ()

    start: Callable[..., None]
    advance: Callable[..., tuple[Any, Any]]
    observe: Callable[..., None]
    legal: Callable[..., None] | None = None

    def __init__(self, render_mode: str | None = None, **params: Any) -> None:
        self.render_mode = render_mode
        self.max_episode_steps = params.pop("max_episode_steps", self.max_episode_steps)
        self._check_class()
        self.params = {name: self._param(name, value) for name, value in self.params.items()}
        CompiledEnv.set_params(self, params)
        self.state = self._new_state()
        # An array, so that compiled code can count in it.
        self._elapsed = np.zeros(1, np.int64)
        self._logits = ActionCodec(self.action_space).logits if self.legal else 0
        if self.legal and not self._logits:
            raise UsageError(f"{self._name} has `legal`, but no discrete action. Remove it.")

    def set_params(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """In training, `Trainer.set_params` calls it on every environment."""
        if not isinstance(values, Mapping | None):
            raise UsageError(f"set_params takes a dict of names and values, not {values!r}.")
        params = dict(self.params)
        for name, value in {**(values or {}), **more}.items():
            if name not in params:
                hint = did_you_mean(str(name), params) or f" It has {list(params)}."
                raise UsageError(f"{self._name} has no parameter {name!r}.{hint}")
            params[name] = self._param(name, value, params[name])
        self.params = params

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if not hasattr(self, "_elapsed"):
            raise UsageError(f"{self._name}.__init__ must call super().__init__(**kwargs).")
        self._elapsed[0] = 0
        self._clear(self.state)
        self.start(self.state, self._values(), self.np_random)
        self._settle(self.state)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space: Any = self.action_space
        is_int = isinstance(space, spaces.Discrete)
        action = int(action) if is_int else np.array(action, space.dtype).reshape(space.shape)
        info = np.zeros(len(self.info_names))
        given = self.state, action, self._values(), self.np_random
        outcome = self.advance(*given, info) if self.info_names else self.advance(*given)
        if not (isinstance(outcome, tuple) and len(outcome) == 2):
            raise self._wrong_outcome(repr(outcome))
        self._elapsed[0] = elapsed = self._elapsed.item() + 1
        truncated = elapsed >= (self.max_episode_steps or np.inf)
        named = dict(zip(self.info_names, info.tolist(), strict=True))
        return self._observation(), float(outcome[0]), bool(outcome[1]), truncated, named

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """A method, which only an environment with `legal` has."""
        if not self.legal:
            raise AttributeError("action_masks")
        return self._mask

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: array.copy() for name, array in self._arrays().items()}
        return arrays | {"elapsed": self._elapsed.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._elapsed[0] = state["elapsed"]
        for name, array in self._arrays().items():
            if state[name].shape != array.shape:
                raise ValueError(f"its {name} has changed shape, from {state[name].shape}")
            array[...] = state[name]

    @staticmethod
    def _clear(state: Any) -> None:
        """Before `start`."""
        for i in range(len(state)):
            state[i] = 0

    @staticmethod
    def _settle(state: Any) -> None:
        """After `start`."""

    def _new_state(self) -> Any:
        return np.zeros(self.state_size)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {"state": self.state}

    def _values(self) -> Any:
        return params_class(tuple(self.params))(*self.params.values())

    def _observation(self) -> Any:
        space: Any = self.observation_space
        obs = np.zeros(space.shape or 1, space.dtype)
        self.observe(self.state, self._values(), obs)
        return obs[0] if isinstance(space, spaces.Discrete) else obs.reshape(space.shape)

    def _mask(self) -> np.ndarray:
        assert self.legal
        mask = np.zeros(self._logits, bool)
        self.legal(self.state, self._values(), mask)
        return mask

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _wrong_outcome(self, found: str) -> UsageError:
        return UsageError(f"{self._name}.advance must return (reward, terminated), not {found}.")

    def _param(self, name: str, value: Any, old: Any = None) -> Any:
        """With the type of the old value, so that a change needs no new compilation."""
        try:
            params_class((name,))
            array = np.array(value, order="C")
        except ValueError as error:
            raise UsageError(f"{self._name} cannot have the parameter {name!r}: {error}") from None
        like = array if old is None else np.asarray(old)
        kind = like.dtype.kind.replace("u", "i")
        if array.dtype.kind not in "biuf":
            raise UsageError(f"{self._name}'s {name} must be a number or an array, not {value!r}.")
        with np.errstate(invalid="ignore"):
            cast = array.astype(like.dtype)
        if array.ndim != like.ndim or (kind != "f" and not np.array_equal(cast, array)):
            wanted = (
                f"an array of {like.dtype} with {like.ndim} axes" if like.ndim else _KINDS[kind]
            )
            raise UsageError(f"{self._name}'s {name} must be {wanted}, like {old}, not {value!r}.")
        cast.flags.writeable = False
        return cast if cast.ndim else cast.item()

    def _check_class(self) -> None:
        for role in "observation_space", "action_space":
            if not isinstance(space := getattr(self, role, None), _SPACES):
                raise UsageError(
                    f"{self._name}.{role} must be a Box, Discrete, MultiDiscrete or MultiBinary, "
                    f"not {space}."
                )
        for name, low in ("state_size", 0), ("max_episode_steps", 1):
            value = getattr(self, name)
            is_whole = isinstance(value, (int, np.integer)) and value >= low
            if not (is_whole or (name == "max_episode_steps" and value is None)):
                raise UsageError(
                    f"{self._name}.{name} must be a whole number from {low}: {value!r}"
                )
        names = self.info_names
        if not (isinstance(names, (tuple, list)) and all(isinstance(n, str) for n in names)):
            raise UsageError(f"{self._name}.info_names must be a tuple of names, not {names!r}.")
        for name, arguments in _ARGUMENTS.items():
            arguments += ("info",) if names and name == "advance" else ()
            found = getattr_static(self, name, None)
            if name == "legal" and found is None:
                continue
            code = getattr(getattr(self, name, None), "__code__", None)
            is_method = isfunction(found) and name not in vars(self)
            if is_method or code is None or code.co_argcount < len(arguments):
                raise UsageError(
                    f"{self._name} needs a @staticmethod {name}({', '.join(arguments)})."
                )


@cache
def params_class(names: tuple[str, ...]) -> Any:
    return namedtuple("Params", names)


class Simulation:
    """MuJoCo's arrays by their own names, and `extra`, which has `state_size` numbers.

    `kernel.py` has the compiled form of each method.
    """

    def __init__(self, model: Any, data: Any, extra: int) -> None:
        arrays = {name: getattr(data, name) for name in _OF_DATA}
        arrays |= {name: getattr(model, name) for name in _OF_MODEL} | {"extra": np.zeros(extra)}
        handles = np.array([model._address, data._address, *_function_addresses()], np.int64)
        first = _mujoco().mjtWarning.mjWARN_BADQPOS.value
        # What compiled code needs beside the arrays that the user's functions name.
        inner = {name: arrays[name] for name in ("body_mass", "qpos0")} | {
            "handles": handles,
            # Those two, as they were when the model's constants were computed.
            "settled": np.concatenate([model.body_mass, model.qpos0]),
            # How often the positions, velocities and accelerations have diverged.
            "divergences": data.warning.number[first : first + 3],
        }
        vars(self).update(arrays | inner, arrays=arrays, inner=inner, _pair=(model, data))

    def step(self, count: int) -> None:
        """`count` steps of the physics, and then the contact forces."""
        self.refresh()
        _mujoco().mj_step(*self._pair, nstep=count)
        _mujoco().mj_rnePostConstraint(*self._pair)

    def forward(self) -> None:
        """Bring all that follows from the positions and velocities up to date."""
        self.refresh()
        _mujoco().mj_forward(*self._pair)

    def reset(self) -> None:
        _mujoco().mj_resetData(*self._pair)

    def refresh(self) -> None:
        """MuJoCo derives constants from the masses and `qpos0`, in an mjData that it overwrites."""
        present, model = np.concatenate([self.body_mass, self.qpos0]), self._pair[0]
        if present.tobytes() != self.settled.tobytes():
            self.settled[:] = present
            _mujoco().mj_setConst(model, _mujoco().MjData(model))

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(vars(self).get("arrays", ()))
        raise AttributeError(f"The state has no {name!r}. It has {known}.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"state.{name} cannot be replaced. Write into it: state.{name}[:] = …")


class CompiledMujocoEnv(CompiledEnv):
    """Give a subclass `model_path`. Its functions get a `Simulation` as their state.

    By default an action has one value for each actuator, within its control range.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}  # type: ignore[misc]
    model_path: str | Path

    def __init__(self, render_mode: str | None = None, **params: Any) -> None:
        mujoco = _mujoco()
        if not hasattr(self, "model_path"):
            raise UsageError(f"{self._name} needs a model_path, which names its XML file.")
        try:
            self.model = model = mujoco.MjModel.from_xml_path(str(self.model_path))
        except ValueError as error:
            raise UsageError(f"{self._name}.model_path cannot be loaded: {error}") from None
        self.data, self.mujoco_renderer = mujoco.MjData(model), None
        if not hasattr(self, "action_space"):
            limited = model.actuator_ctrllimited.astype(bool)[:, None]
            bounds = np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf])
            self.action_space = spaces.Box(*bounds.astype(np.float32).T)
        super().__init__(render_mode, **params)

    def render(self) -> Any:
        self.mujoco_renderer = self.mujoco_renderer or _mujoco().Renderer(self.model)
        self.mujoco_renderer.update_scene(self.data, 0 if self.model.ncam else -1)
        return self.mujoco_renderer.render()

    def close(self) -> None:
        if self.mujoco_renderer:
            self.mujoco_renderer.close()
            self.mujoco_renderer = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | physics_of(self.model, self.data, names=())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        load_physics(self.model, self.data, state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy's state must view the copy's own model and data."""
        own = self.state.extra, self.state.settled
        return vars(self) | {"state": own, "mujoco_renderer": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.state = self._new_state()
        self.state.extra[:], self.state.settled[:] = attributes["state"]

    @staticmethod
    def _clear(state: Any) -> None:
        state.reset()
        for i in range(len(state.extra)):
            state.extra[i] = 0

    @staticmethod
    def _settle(state: Any) -> None:
        state.forward()

    def _new_state(self) -> Any:
        return Simulation(self.model, self.data, self.state_size)

    def _arrays(self) -> dict[str, np.ndarray]:
        return self.state.arrays


def physics_of(model: Any, data: Any, names: Sequence[str] = _OF_DATA) -> dict[str, np.ndarray]:
    mujoco = _mujoco()
    physics = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION))
    mujoco.mj_getState(model, data, physics, mujoco.mjtState.mjSTATE_INTEGRATION)
    # The arrays too: what is derived lags the physics by a step, so it cannot be recomputed.
    return {name: getattr(data, name).copy() for name in names} | {"physics": physics}


def load_physics(model: Any, data: Any, state: dict[str, Any]) -> None:
    for name in _OF_DATA:
        getattr(data, name)[...] = state[name]
    _mujoco().mj_setState(model, data, state["physics"], _mujoco().mjtState.mjSTATE_INTEGRATION)


@cache
def _mujoco() -> Any:
    return import_extra("mujoco", "mujoco", "A MuJoCo environment")


@cache
def _function_addresses() -> list[int]:
    """In the library that the Python bindings have loaded."""
    files = Path(_mujoco().__file__).parent.glob("libmujoco.*")
    library = ctypes.CDLL(str(next(files, _mujoco()._functions.__file__)))
    functions = (getattr(library, f"mj_{name}") for name in MUJOCO_FUNCTIONS)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
