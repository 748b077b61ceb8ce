"""A Stable-Baselines3 .zip with an MLP policy, and the statistics of its VecNormalize."""

import base64
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.moments import EPSILON, Moments
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.errors import UsageError

_TORCH_TYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2"}
_OF_AN_MLP = re.compile(
    r"log_std|(mlp_extractor\.(policy|value)_net\.\d+|action_net|value_net)\.(weight|bias)"
)
_USUAL_EXTRACTORS = ("FlattenExtractor", "CombinedExtractor")


class Input(NamedTuple):
    """The model's observation, or one key of it."""

    # Of a Box: its low and high bounds, [2, ...].
    bounds: np.ndarray | None
    # Whether Stable-Baselines3 takes it for an image, and divides it by 255.
    is_pixels: bool
    # In the shape that VecNormalize saw: one frame's, if the frames were stacked after it.
    moments: Moments = Moments()


@dataclass(frozen=True)
class Sb3Model:
    # The (weight, bias) of each layer, with the head last. Actions are in the environment's units.
    policy: list[tuple[np.ndarray, np.ndarray]]
    value: list[tuple[np.ndarray, np.ndarray]]
    log_std: np.ndarray | None
    # The class of the action space.
    actions: str
    # By key, in the order that the network reads them. Without a Dict the one key is empty.
    inputs: dict[str, Input]
    # Those under which its weights mean the same.
    options: dict[str, Any]
    returns: Moments
    statistics_file: Path | None = None

    @property
    def observations(self) -> Moments:
        """Flat, with an entry for each of the network's inputs."""
        means, variances, weight = [], [], 0.0
        for bounds, _, (weight, mean, variance) in self.inputs.values():
            if not weight or bounds is None:
                return Moments()
            frames = np.floor_divide(bounds.shape[1:], mean.shape)
            means.append(np.tile(mean, frames).ravel())
            variances.append(np.tile(variance, frames).ravel())
        return Moments(weight, np.concatenate(means), np.concatenate(variances))


def read_sb3_model(path: Path, normalize_obs: bool | None) -> Sb3Model:
    """With `normalize_obs` False, a model that trained under VecNormalize needs no statistics."""
    with _reading(path, "a Stable-Baselines3 model"), zipfile.ZipFile(path) as archive:
        # Beside each pickled attribute, this JSON holds the same as text.
        data, tensors = json.loads(archive.read("data")), _torch_tensors(archive.read("policy.pth"))
        activation, settings = _check_mlp(path, data, tensors), data.get("policy_kwargs") or {}
        policy = _layers(tensors, "policy_net", "action_net")
        value = _layers(tensors, "value_net", "value_net")
        actions = _class_name(data["action_space"][":type:"])
        space = _read_pickle(base64.b64decode(data["observation_space"][":serialized:"]))
        parts = space.state.get("spaces", {"": space})
        inputs = {str(key): _input(part.state, settings) for key, part in parts.items()}
    hidden, value_hidden = (tuple(len(b) for _, b in layers[:-1]) for layers in (policy, value))
    was_normalized = data.get("_last_original_obs") is not None
    options: dict[str, Any] = {
        "hidden": hidden,
        "value_hidden": None if value_hidden == hidden else value_hidden,
        "activation": activation,
        "networks": "dual",
        "distribution": "gaussian",
        "recurrent": None,
        "normalize_obs": False,
        "normalize_reward": was_normalized,
    }
    log_std = None if data.get("use_sde") else tensors.get("log_std")
    if log_std is not None:
        options["log_std"] = min(max(float(settings.get("log_std_init", 0)), -10.0), 1.0)
    model = Sb3Model(policy, value, log_std, actions, inputs, options, Moments())
    if was_normalized and (file := _statistics_file(path)):
        return _with_statistics(model, file)
    if was_normalized and normalize_obs is not False:
        raise UsageError(
            f"{path} was trained under VecNormalize, whose statistics are not in the .zip. Put "
            f"the file that VecNormalize.save wrote at {path.with_suffix('.pkl')}. If it left "
            "observations raw, pass --no-normalize-obs."
        )
    return model


def _input(space: dict[str, Any], settings: dict[str, Any]) -> Input:
    if "low" not in space:
        return Input(None, False)
    low, high = bounds = np.array([_numpy_array(space[side]) for side in ("low", "high")])
    is_image = low.ndim == 3 and space["dtype"].arguments[0] == "u1"
    is_image = is_image and not low.any() and (high == 255).all()
    return Input(bounds, bool(is_image and settings.get("normalize_images", True)))


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # a pickle can hold a structure of any shape
        raise UsageError(f"{path} cannot be read as {what} ({error!r}). Save it again.") from None


def _class_name(text: str) -> str:
    return text.removesuffix("'>").rpartition(".")[2]


def _check_mlp(path: Path, data: dict[str, Any], tensors: dict[str, np.ndarray]) -> str:
    """Returns its activation."""
    settings = data.get("policy_kwargs") or {}
    activation = _class_name(settings.get("activation_fn", "Tanh"))
    extractor = _class_name(settings.get("features_extractor_class", "FlattenExtractor"))
    others = [name for name in tensors if not _OF_AN_MLP.fullmatch(name)]
    if "action_net.weight" not in tensors:
        module = data["policy_class"].get("__module__", "another algorithm")
        problem = f"a policy of {module}, which is no actor-critic of PPO's kind"
    elif others:
        problem = f"layers that are no part of a plain MLP, such as {others[0]}"
    elif extractor not in _USUAL_EXTRACTORS:
        problem = f"the features extractor {extractor}"
    elif settings.get("squash_output"):
        problem = "squash_output"
    elif activation.lower() not in OPTIONS["activation"].choices:
        problem = f"the activation {activation}"
    else:
        return activation.lower()
    raise UsageError(
        f"{path} is a Stable-Baselines3 model with {problem}. A warm start takes the MlpPolicy of "
        f"PPO or A2C, with one of: {', '.join(OPTIONS['activation'].choices)}."
    )


def _layers(tensors: dict[str, np.ndarray], body: str, head: str) -> list[Any]:
    count = sum(name.startswith(f"mlp_extractor.{body}.") for name in tensors) // 2
    names = [*(f"mlp_extractor.{body}.{2 * depth}" for depth in range(count)), head]
    return [(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in names]


def _statistics_file(path: Path) -> Path | None:
    """Beside the model, under its name or where CheckpointCallback or the RL Zoo saves them."""
    of_checkpoint = re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1", path.stem, count=1)
    names = [f"{path.stem}.pkl", f"{of_checkpoint}.pkl", f"{path.stem}/vecnormalize.pkl"]
    places = (path.parent / name for name in (*names, "vecnormalize.pkl", "vec_normalize.pkl"))
    return next((place for place in places if place.is_file()), None)


def _with_statistics(model: Sb3Model, file: Path) -> Sb3Model:
    with _reading(file, "the statistics of a VecNormalize"):
        state, inputs = _read_pickle(file.read_bytes()).state, dict(model.inputs)
        options = {"normalize_obs": state["norm_obs"], "normalize_reward": state["norm_reward"]}
        returns = _moments(state["ret_rms"], state) if state["norm_reward"] else Moments()
        returns = Moments(*(np.asarray(part).item() for part in returns))
        if state["norm_obs"]:
            options["clip_obs"] = min(float(state["clip_obs"]), OPTIONS["clip_obs"].high or 0)
            parts = state["obs_rms"] if type(state["obs_rms"]) is dict else {"": state["obs_rms"]}
            for key, part in inputs.items():
                if key not in parts:
                    raise UsageError(
                        f"{file} leaves the observation's {key!r} raw, and normalize_obs "
                        "standardises all of it. Such a model cannot start a run."
                    )
                inputs[key] = part._replace(moments=_moments(parts[key], state))
        model = replace(model, inputs=inputs, returns=returns, options=model.options | options)
        if state["norm_obs"] and len(model.observations.mean) != model.policy[0][0].shape[1]:
            raise UsageError(f"{file} is of other observations than the model. Put its own there.")
    return replace(model, statistics_file=file)


def _moments(running: Any, settings: dict[str, Any]) -> Moments:
    count, mean, variance = (_numpy_array(running.state[k]) for k in ("count", "mean", "var"))
    return Moments(float(count), mean, variance + (settings["epsilon"] - EPSILON))


class _Record(dict[Any, Any]):
    """Stands for any pickled object, so that no code runs: its arguments, state and items."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "_Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        pass


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        return type(name, (_Record,), {})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def _read_pickle(data: bytes) -> Any:
    """Every instance of a class comes as a _Record, whose type has that class's name."""
    return _Reader(io.BytesIO(data)).load()


def _numpy_array(value: Any) -> np.ndarray:
    """From the record of a NumPy array or scalar, or from a plain number."""
    if not isinstance(value, _Record):
        return np.array(float(value))
    if type(value).__name__ == "scalar":
        (dtype, data), shape, order = value.arguments, (), "C"
    elif type(value).__name__ == "_frombuffer":
        data, dtype, shape, order = value.arguments[:4]
    else:
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
    return values.astype(np.float64).reshape(shape, order="F" if order == "F" else "C")


def _torch_tensors(data: bytes) -> dict[str, np.ndarray]:
    """The floating-point tensors of a state dict that `torch.save` wrote."""
    archive, tensors = zipfile.ZipFile(io.BytesIO(data)), {}
    root = archive.namelist()[0].partition("/")[0]
    for name, tensor in _read_pickle(archive.read(f"{root}/data.pkl")).items():
        (_, storage, key, *_), offset, shape, strides = tensor.arguments[:4]
        dtype = np.dtype(_TORCH_TYPES.get(storage.__name__, "u1"))
        # Unlike as_strided, this constructor checks the strides against the buffer.
        view: np.ndarray = np.ndarray(
            shape,
            dtype,
            archive.read(f"{root}/data/{key}"),
            offset * dtype.itemsize,
            [stride * dtype.itemsize for stride in strides],
        )
        tensors[name] = view.astype(np.float32)
    return tensors
