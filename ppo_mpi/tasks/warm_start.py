"""Start a new run from another's weights and normalisers."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.base.bundles import SB3_MODEL, kind_of_file
from ppo_mpi.base.encoding import Arrays, decode
from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import EPSILON, UNMOVABLE, Moments
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.sb3_model import Sb3Model, read_sb3_model
from ppo_mpi.config.values import flag_of, read_options
from ppo_mpi.errors import UsageError
from ppo_mpi.learn.state import PolicyState
from ppo_mpi.nets.codecs import CENTRAL_KEY
from ppo_mpi.nets.network import LOG_STD, ModelSpec
from ppo_mpi.parallel.world import World
from ppo_mpi.tasks.from_sb3 import as_stored_policy
from ppo_mpi.tasks.policy_file import StoredPolicy, first_misfit
from ppo_mpi.tasks.tensors import from_rsl_rl

_MUST_MATCH = [name for name, option in OPTIONS.items() if option.must_match]
_INHERITED = {n for n, o in OPTIONS.items() if o.must_match or o.builds in ("network", "critic")}
_INHERITED -= {"algo", "model"}
# A variance whose inverse root rounds to 0.
_BEYOND_FLOAT32 = 1e100


def with_inherited(given: dict[str, Any]) -> dict[str, Any]:
    """`given`, laid over the options under which the weights of its warm start mean the same."""
    if not given.get("warm_start") or given.get("lm"):
        return given
    if model := sb3_model_of(given["warm_start"], given.get("normalize_obs")):
        inherited = {"preset": "textbook"} | model.options
    elif of_rsl_rl := from_rsl_rl.rsl_rl_model_of(Path(given["warm_start"])):
        inherited = of_rsl_rl.options
    else:
        options = _options_of(StoredPolicy.read(Path(given["warm_start"])).members[0])
        options["critic_keys"] = [k for k in options.get("critic_keys", ()) if k != CENTRAL_KEY]
        if options.get("distribution") not in OPTIONS["distribution"].choices:
            options.pop("distribution", None)  # only the user may name code to import
        inherited = read_options({name: options[name] for name in options.keys() & _INHERITED})
    # What the source does not name, it did without, whatever the recipe has.
    inherited = {name: getattr(Config, name) for name in _INHERITED} | inherited
    allowed = (*given.get("allow_unused", ()), *(inherited.keys() - given.keys()))
    return inherited | given | {"allow_unused": allowed}


def sb3_model_of(warm_start: str | None, normalize_obs: bool | None) -> Sb3Model | None:
    if warm_start and kind_of_file(Path(warm_start)) == SB3_MODEL:
        return read_sb3_model(Path(warm_start), normalize_obs)
    return None


def _options_of(stored: StoredPolicy) -> dict[str, Any]:
    """The first release's files do not name normalize_reward, but only it fills `returns`."""
    return {"normalize_reward": stored.returns.weight > 0} | decode(stored.spec["options"], {})


def warm_start(
    path: Path,
    policies: dict[str, PolicyState],
    specs: dict[str, ModelSpec],
    agents: dict[str, str],
    world: World,
) -> None:
    """Collective. `path` is a run, a policy file, or a model of Stable-Baselines3 or rsl_rl.

    `agents` names each agent's policy, and is empty with a single agent.
    """

    def read() -> dict[str, StoredPolicy]:
        if agents:
            stored = StoredPolicy.read(path)
            return {name: _same_agents(stored, agents, name) for name in policies}
        if model := sb3_model_of(str(path), specs[""].config.normalize_obs):
            return {"": as_stored_policy(model, specs[""], policies[""].backend.tensors())}
        if of_rsl_rl := from_rsl_rl.rsl_rl_model_of(path):
            return {"": from_rsl_rl.as_stored_policy(of_rsl_rl, specs[""])}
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
    # The critic's first outputs carry over, and any further ones start anew.
    count = spec.config.value_outputs
    for name in {"value_head.weight", "value_head.bias"} & tensors.keys() & own.keys():
        if tensors[name].shape[1:] == own[name].shape[1:]:
            tensors[name] = np.concatenate([tensors[name], own[name][len(tensors[name]) :]])[:count]
    if misfit := first_misfit(tensors, own):
        raise UsageError(
            f"{prefix} does not fit: {misfit}. Both runs need the same spaces and network options."
        )
    if spec.config.log_std != theirs.config.log_std and LOG_STD in own:
        log.info(f"The deviation starts anew, at the given log_std={spec.config.log_std:g}.")
        tensors[LOG_STD] = own[LOG_STD].copy()
    policy.backend.load_tensors(tensors)
    _load_critic_units(stored, spec, policy)
    policy.set_observations(_observations(stored, spec))


def _load_critic_units(stored: StoredPolicy, spec: ModelSpec, policy: PolicyState) -> None:
    """Its values keep their meaning, whether or not this run scales the rewards as that one did."""
    was_scaled, is_scaled = _options_of(stored)["normalize_reward"], spec.config.normalize_reward
    if was_scaled == is_scaled:
        policy.returns = stored.returns
    elif spec.config.value_outputs > 1 or "value_head.weight" not in stored.tensors:
        # Only the user's hooks know which of several outputs are in the rewards' units.
        has_several = spec.config.value_outputs > 1
        critic = "a critic with several outputs" if has_several else "a model with its own heads"
        raise UsageError(
            f"warm_start has normalize_reward={was_scaled}, and the values of {critic} cannot be "
            "rescaled. Leave out --normalize-reward, which is then inherited."
        )
    elif was_scaled:
        policy.scale_values(replace(policy, returns=stored.returns).reward_unit)
    else:
        policy.has_raw_values = True


def _observations(stored: StoredPolicy, spec: ModelSpec) -> Moments:
    """Weights that were fitted before the normaliser saw anything, as a clone's, need it kept."""
    if stored.observations.weight or not spec.config.normalize_obs:
        return stored.observations
    log.info("The policy was made before its normaliser had any data, so that now stays fixed.")
    return fixed_normalizer(stored.tensors, spec.config.unit_free)


def fixed_normalizer(tensors: Arrays, unit_free: bool) -> Moments:
    """Moments that give the normaliser among these tensors, and that no data moves."""
    mean, scale = (tensors[name].astype(np.float64) for name in ("obs_mean", "obs_scale"))
    # A scale of 0 hides a feature. Under unit_free, that is one which does not vary.
    variance = np.full_like(scale, 0 if unit_free else _BEYOND_FLOAT32)
    np.divide(1, scale**2, out=variance, where=scale != 0)
    return Moments(UNMOVABLE, mean, variance - (0 if unit_free else EPSILON))
