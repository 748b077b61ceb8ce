"""Start a new run from another's weights and normalisers."""

from ppo_mpi.config import OPTIONS
from ppo_mpi.errors import UsageError
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.options.files import storable
from ppo_mpi.options.values import flag_of
from ppo_mpi.state import PolicyState
from ppo_mpi.tasks.policy_file import StoredPolicy, first_misfit

_MUST_MATCH = [name for name, option in OPTIONS.items() if option.must_match]


def warm_start(stored: StoredPolicy, spec: ModelSpec, policy: PolicyState) -> None:
    """The optimiser, the counters and the schedules start anew."""
    prefix, theirs = f"warm_start={spec.config.warm_start}", ModelSpec.from_json(stored.spec)
    stored_options, options = storable(theirs.config), storable(spec.config)
    settings = {name: (stored_options[name], options[name]) for name in _MUST_MATCH}
    # Shared and detached networks have the same layers, and differ only in their gradients.
    if (theirs.network.sharing == "dual") != (spec.network.sharing == "dual"):
        settings["networks"] = theirs.network.sharing, spec.network.sharing
    if differing := {name: pair for name, pair in settings.items() if pair[0] != pair[1]}:
        there, here = (
            ", ".join(f"{name}={pair[side]!r}" for name, pair in differing.items())
            for side in (0, 1)
        )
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
