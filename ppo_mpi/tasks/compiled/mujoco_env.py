"""A compiled environment whose state is a MuJoCo simulation."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.tasks.compiled.env import CompiledEnv

# Those arrays of mjData that keep their address and size.
_OF_DATA = """qpos qvel act ctrl qacc qfrc_applied xfrc_applied mocap_pos mocap_quat sensordata
    xpos xquat xmat xipos geom_xpos site_xpos site_xmat subtree_com cinert cvel cacc cfrc_int
    cfrc_ext qfrc_actuator actuator_force ten_length ten_velocity""".split()  # noqa: SIM905
_OF_MODEL = "qpos0", "body_mass", "geom_friction", "dof_damping"
# After the addresses of the model and the data, `handles` has those of these functions.
FUNCTIONS = "mj_step", "mj_forward", "mj_resetData", "mj_rnePostConstraint"


class Simulation:
    """MuJoCo's arrays by their own names, and `extra`, which has `state_size` numbers.

    `native.py` has the compiled form of each method.
    """

    def __init__(self, model: Any, data: Any, extra: int) -> None:
        arrays = {name: getattr(data, name) for name in _OF_DATA}
        arrays |= {name: getattr(model, name) for name in _OF_MODEL} | {"extra": np.zeros(extra)}
        handles = np.array([model._address, data._address, *_function_addresses()], np.int64)
        vars(self).update(arrays, arrays=arrays, handles=handles, _pair=(model, data))

    def step(self, count: int) -> None:
        """`count` steps of the physics, and then the contact forces."""
        _mujoco().mj_step(*self._pair, nstep=count)
        _mujoco().mj_rnePostConstraint(*self._pair)

    def forward(self) -> None:
        """Bring all that follows from the positions and velocities up to date."""
        _mujoco().mj_forward(*self._pair)

    def reset(self) -> None:
        _mujoco().mj_resetData(*self._pair)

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
        mujoco = _mujoco()
        physics = np.empty(mujoco.mj_stateSize(self.model, mujoco.mjtState.mjSTATE_INTEGRATION))
        mujoco.mj_getState(self.model, self.data, physics, mujoco.mjtState.mjSTATE_INTEGRATION)
        # The arrays too: what is derived lags the physics by a step, so it cannot be recomputed.
        return super().state_dict() | {"physics": physics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mujoco = _mujoco()
        super().load_state_dict(state)
        whole = mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_setState(self.model, self.data, state["physics"], whole)

    def __getstate__(self) -> dict[str, Any]:
        """A copy's state must view the copy's own model and data."""
        return vars(self) | {"state": self.state.extra, "mujoco_renderer": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.state = self._new_state()
        self.state.extra[:] = attributes["state"]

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


@cache
def _mujoco() -> Any:
    return import_extra("mujoco", "mujoco", "A MuJoCo environment")


@cache
def _function_addresses() -> list[int]:
    """In the library that the Python bindings have loaded."""
    files = Path(_mujoco().__file__).parent.glob("libmujoco.*")
    library = ctypes.CDLL(str(next(files, _mujoco()._functions.__file__)))
    return [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in FUNCTIONS]
