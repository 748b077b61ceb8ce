"""Start a new run from another's weights and normalisers."""

from functools import partial
from pathlib import Path

import numpy as np

from ppo_mpi.base.bundles import SB3_MODEL, kind_of_file
from ppo_mpi.base.encoding import Arrays, encode
from ppo_mpi.base.messages import log
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.config.sb3_model import Sb3Model, read_sb3_model
from ppo_mpi.config.values import flag_of
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.nets.codecs import ActionCodec
from ppo_mpi.nets.network import LOG_STD_BOUNDS, ModelSpec
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.policy_file import StoredPolicy, first_misfit

_MUST_MATCH = [name for name, option in OPTIONS.items() if option.must_match]


def warm_start(
    path: Path,
    policies: dict[str, PolicyState],
    specs: dict[str, ModelSpec],
    agents: dict[str, str],
    world: World,
) -> None:
    """Collective. `path` is a run, a policy file, or a model of Stable-Baselines3.

    `agents` names each agent's policy, and is empty with a single agent.
    """

    def read() -> dict[str, StoredPolicy]:
        if agents:
            stored = StoredPolicy.read(path)
            return {name: _same_agents(stored, agents, name) for name in policies}
        if kind_of_file(path) == SB3_MODEL:
            return {"": _from_sb3(path, specs[""], policies[""])}
        return {"": StoredPolicy.read(path).of_agent()}

    for name, stored in world.from_root(read).items():
        world.together(partial(_load, stored, specs[name], policies[name]))


def _same_agents(stored: StoredPolicy, agents: dict[str, str], policy: str) -> StoredPolicy:
    """The stored policy that played the agents of this one."""
    own = [agent for agent, name in agents.items() if name == policy]
    known = [agent for agent in own if agent in stored.agents]
    if not known and len(stored.members) > 1:
        raise UsageError(
            f"warm_start has several policies, and none played {own[0]!r}. Name a run "
            "with this game's agents, or one with a single policy."
        )
    if len({stored.agents[agent] for agent in known}) > 1:
        log.warning(
            f"In warm_start, {', '.join(known)} had several policies. Here they share "
            f"one, which starts from {known[0]}'s. --policies separate keeps them all."
        )
    return stored.of_agent(known[0] if known else None)


def _from_sb3(path: Path, spec: ModelSpec, policy: PolicyState) -> StoredPolicy:
    model = read_sb3_model(path, spec.config.normalize_obs)
    # What the model lacks, such as a gSDE model's deviation, stays as this run has drawn it.
    tensors = policy.backend.tensors() | _policy_head(model, spec.codecs.action, path)
    for trunk, layers in ("trunk", model.policy), ("value_trunk", model.value):
        for depth, layer in enumerate(layers[:-1]):
            tensors |= _named(f"{trunk}.encoder.vector.{2 * depth}", *layer)
    tensors |= _named("value_head", *model.value[-1])
    options = spec.stored["options"] | encode(model.options, {})
    return StoredPolicy(
        tensors, spec.stored | {"options": options}, model.observations, model.returns
    )


def _load(stored: StoredPolicy, spec: ModelSpec, policy: PolicyState) -> None:
    """The optimiser, the counters and the schedules start anew."""
    prefix, theirs = f"warm_start={spec.config.warm_start}", ModelSpec.from_json(stored.spec)
    stored_options, options = storable(theirs.config), storable(spec.config)
    settings = {name: (stored_options[name], options[name]) for name in _MUST_MATCH}
    # Shared and detached networks have the same layers, and differ only in their gradients.
    if (theirs.sharing == "dual") != (spec.sharing == "dual"):
        settings["networks"] = theirs.sharing, spec.sharing
    if differing := {name: pair for name, pair in settings.items() if pair[0] != pair[1]}:
        there, here = (
            ", ".join(f"{name}={pair[side]!r}" for name, pair in differing.items())
            for side in (0, 1)
        )
        if theirs.config.central_critic != spec.config.central_critic:
            differing = {"central_critic": (None, None)}  # it sets critic_keys and networks
        flags = ", ".join(map(flag_of, differing))
        raise UsageError(f"{prefix} has {there}, and this run has {here}. Match it with {flags}.")
    # Only PPG has this head, so a run may start with a new one or drop the stored one.
    own, optional = policy.backend.tensors(), "auxiliary_head."
    tensors = {name: array for name, array in own.items() if name.startswith(optional)}
    tensors |= {n: a for n, a in stored.tensors.items() if n in own or not n.startswith(optional)}
    if misfit := first_misfit(tensors, own):
        raise UsageError(
            f"{prefix} does not fit: {misfit}. Both runs need the same spaces and network options."
        )
    policy.backend.load_tensors(tensors)
    policy.returns = stored.returns
    policy.set_observations(stored.observations)


def _policy_head(model: Sb3Model, action: ActionCodec, path: Path) -> Arrays:
    weight, bias = model.policy[-1]
    if model.actions == "MultiBinary":  # one logit for each bit there, and one for each value here
        weight, bias = (np.insert(part, range(len(part)), 0, axis=0) for part in (weight, bias))
    if model.actions != type(action.space).__name__ or len(bias) != action.outputs:
        raise UsageError(
            f"warm_start={path} has a {model.actions} action space with {len(bias)} outputs, and "
            f"this environment has {action.space}. Name the model's own with --env."
        )
    if not action.continuous:
        return _named("policy_head", weight, bias)
    # There an action is in the environment's units. Here ±1 means the bounds.
    leaf = action.leaves[()]
    scale = np.where(np.asarray(leaf.scale) > 0, np.asarray(leaf.scale), 1)
    tensors = _named("policy_head", weight / scale[:, None], (bias - leaf.offset) / scale)
    if model.log_std is not None:
        log_std = np.clip(model.log_std - np.log(scale), *LOG_STD_BOUNDS)
        tensors["distribution.log_std"] = log_std.astype(np.float32)
    return tensors


def _named(layer: str, weight: np.ndarray, bias: np.ndarray) -> Arrays:
    return {f"{layer}.weight": weight.astype(np.float32), f"{layer}.bias": bias.astype(np.float32)}
