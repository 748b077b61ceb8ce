"""A checkpoint of rsl_rl as a policy of this run, which gives the same outputs."""

import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.bundles import TORCH_CHECKPOINT, kind_of_file
from ppo_mpi.base.encoding import Arrays
from ppo_mpi.base.moments import EPSILON, Moments
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.network import LOG_STD, LOG_STD_BOUNDS, ModelSpec
from ppo_mpi.tasks.from_sb3 import layer_tensors
from ppo_mpi.tasks.policy_file import StoredPolicy

# Its normaliser adds this to a deviation.
_FLOOR = 1e-2
# Up to version 3 one module held both networks, and in version 2 the normalisers lay beside it.
_PREFIXES = {
    "actor_state_dict": "actor.",
    "critic_state_dict": "critic.",
    "model_state_dict": "",
    "obs_norm_state_dict": "actor.obs_normalizer.",
    "critic_obs_norm_state_dict": "critic.obs_normalizer.",
    "privileged_obs_norm_state_dict": "critic.obs_normalizer.",
}
_KNOWN = re.compile(
    r"(actor|critic)\.(\d+\.(weight|bias)|obs_normalizer\.(_mean|_var|_std|count))|(log_)?std"
)


class Network(NamedTuple):
    # The (weight, bias) of each layer, with the head last.
    layers: list[tuple[np.ndarray, np.ndarray]]
    # Under which our normaliser does as its own did. Of no weight, if it had none.
    moments: Moments


class RslRlModel(NamedTuple):
    actor: Network
    critic: Network
    log_std: np.ndarray

    @property
    def options(self) -> dict[str, Any]:
        """Those under which its weights mean the same. The file does not name the activation."""
        hidden = [tuple(len(bias) for _, bias in own.layers[:-1]) for own in self[:2]]
        options = {"hidden": hidden[0], "value_hidden": hidden[1], "activation": "elu"}
        is_normalized = any(own.moments.weight for own in (self.actor, self.critic))
        return options | ({"normalize_obs": True, "clip_obs": 1e30} if is_normalized else {})


def rsl_rl_model_of(path: Path) -> RslRlModel | None:
    """None if the file is something else. Nothing in it is run."""
    if kind_of_file(path) != TORCH_CHECKPOINT:
        return None
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UsageError(
            f"warm_start={path} is a PyTorch checkpoint that is damaged, or holds more than "
            "tensors and plain values. If it is rsl_rl's, save it again without its infos."
        ) from None
    if not (isinstance(saved, dict) and "iter" in saved and saved.keys() & _PREFIXES.keys()):
        return None
    tensors: Arrays = {}
    for part in saved.keys() & _PREFIXES.keys():
        for key, tensor in saved[part].items():
            name = re.sub(r"^(actor|critic)(_|\.mlp\.)", r"\1.", _PREFIXES[part] + key)
            name = re.sub(r"^actor\.(?:distribution\.)?((?:log_)?std)(_param)?$", r"\1", name)
            if not _KNOWN.fullmatch(name):
                raise UsageError(
                    f"warm_start={path} has the tensor {key}. Of rsl_rl's models, only an MLP "
                    "with a Gaussian of learned deviations can be taken over."
                )
            tensors[name] = tensor.double().numpy()
    if not (tensors.keys() & {"std", "log_std"} and "critic.0.weight" in tensors):
        raise UsageError(f"warm_start={path} lacks a critic or a deviation. Name one of PPO's.")
    log_std = tensors["log_std"] if "log_std" in tensors else np.log(tensors["std"].clip(1e-30))
    return RslRlModel(_network(tensors, "actor"), _network(tensors, "critic"), log_std)


def _network(tensors: Arrays, name: str) -> Network:
    weights = (key for key in tensors if re.fullmatch(rf"{name}\.\d+\.weight", key))
    places = sorted(int(key.split(".")[1]) for key in weights)
    layers = [(tensors[f"{name}.{at}.weight"], tensors[f"{name}.{at}.bias"]) for at in places]
    width, normalizer = layers[0][0].shape[1], f"{name}.obs_normalizer."
    if f"{normalizer}_mean" not in tensors:
        return Network(layers, Moments(0.0, np.zeros(width), np.ones(width)))
    mean, deviation = (tensors[normalizer + part].ravel() for part in ("_mean", "_std"))
    count = max(1.0, float(tensors.get(f"{normalizer}count", 2**24)))
    return Network(layers, Moments(count, mean, (deviation + _FLOOR) ** 2 - EPSILON))


def as_stored_policy(model: RslRlModel, spec: ModelSpec) -> StoredPolicy:
    """Our critic also reads the policy's groups. Where its own did not, those weights are 0."""
    config, seen = spec.config, spec.codecs.observation
    own, private = (_columns(spec, keys) for keys in (config.obs_keys, config.critic_keys))
    choices = [[own], [private, own, own + private]]
    reads = [
        _read_by(name, network, options, spec)
        for name, network, options in zip(("actor", "critic"), model[:2], choices, strict=True)
    ]
    moments = Moments(0.0, np.zeros(seen.features), np.ones(seen.features))
    networks: list[Network] = [model.actor, model.critic]
    for network, columns in zip(networks[::-1], reads[::-1], strict=True):
        if config.normalize_obs:
            moments.mean[columns], moments.variance[columns] = network.moments[1:]
            moments = moments._replace(weight=max(moments.weight, network.moments.weight))
    tensors = {LOG_STD: model.log_std.clip(*LOG_STD_BOUNDS).astype(np.float32)}
    ends = ("trunk", "policy_head"), ("value_trunk", "value_head")
    for (trunk, head), (layers, theirs), columns in zip(ends, networks, reads, strict=True):
        # The first layer takes up any difference between its normaliser and ours.
        weight = layers[0][0] / theirs.deviation
        bias = layers[0][1] + weight @ (moments.mean[columns] - theirs.mean)
        wide = np.zeros((len(weight), spec.torsos[trunk].reads.features))
        wide[:, columns] = weight * moments.deviation[columns]
        *hidden, last = (wide, bias), *layers[1:]
        for depth, layer in enumerate(hidden):
            tensors |= layer_tensors(f"{trunk}.encoder.vector.{2 * depth}", *layer)
        tensors |= layer_tensors(head, *last)
    normalizer = np.array([moments.mean, 1 / moments.deviation], np.float32)
    tensors["obs_mean"], tensors["obs_scale"] = normalizer
    options = spec.stored["options"] | {"normalize_reward": False}
    return StoredPolicy(tensors, spec.stored | {"options": options}, moments, Moments())


def _columns(spec: ModelSpec, groups: tuple[str, ...]) -> list[int]:
    """Of those groups in the order given."""
    leaves = spec.codecs.observation.vectors
    spans = (leaf.columns for name in groups for leaf in leaves if leaf.path[:1] == (name,))
    return [column for span in spans for column in range(span.start, span.stop)]


def _read_by(name: str, network: Network, choices: list[list[int]], spec: ModelSpec) -> list[int]:
    width, config = network.layers[0][0].shape[1], spec.config
    for columns in choices:
        if len(columns) == width and spec.sharing == "dual":
            return columns
    own, private = (len(_columns(spec, keys)) for keys in (config.obs_keys, config.critic_keys))
    raise UsageError(
        f"The {name} of warm_start={config.warm_start} is a network of its own that reads {width} "
        f"values. Here networks is {spec.sharing}, obs_keys={list(config.obs_keys)} have {own} "
        f"values, and critic_keys={list(config.critic_keys)} have {private}. Name its simulator "
        "and its groups."
    )
