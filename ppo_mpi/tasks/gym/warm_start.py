"""Start a new run from another's weights and normalisers."""

from ppo_mpi.backends.interface import Backend
from ppo_mpi.errors import UsageError
from ppo_mpi.models.spec import ModelSpec
from ppo_mpi.options.values import flag_of
from ppo_mpi.state import RunState
from ppo_mpi.tasks.policy_file import StoredPolicy, first_misfit

# With another value of one of these, tensors of the same shape would mean something else.
_MUST_MATCH = ("hidden", "activation", "recurrent", "frame_stack", "normalize_obs")


def warm_start(stored: StoredPolicy, spec: ModelSpec, backend: Backend, state: RunState) -> None:
    """The optimiser, the counters and the schedules start anew."""
    prefix, theirs = f"warm_start={spec.config.warm_start}", ModelSpec.from_json(stored.spec)
    settings = {n: (getattr(theirs.config, n), getattr(spec.config, n)) for n in _MUST_MATCH}
    # Shared and detached networks have the same layers, and differ only in their gradients.
    if (theirs.networks == "dual") != (spec.networks == "dual"):
        settings["networks"] = theirs.networks, spec.networks
    if differing := {name: pair for name, pair in settings.items() if pair[0] != pair[1]}:
        there, here = (
            ", ".join(f"{name}={pair[side]!r}" for name, pair in differing.items())
            for side in (0, 1)
        )
        flags = ", ".join(map(flag_of, differing))
        raise UsageError(f"{prefix} has {there}, and this run has {here}. Match it with {flags}.")
    # Only PPG has this head, so a run may start with a new one or drop the stored one.
    own, optional = backend.tensors(), "auxiliary_head."
    tensors = {name: array for name, array in own.items() if name.startswith(optional)}
    tensors |= {n: a for n, a in stored.tensors.items() if n in own or not n.startswith(optional)}
    if misfit := first_misfit(tensors, own):
        raise UsageError(
            f"{prefix} does not fit: {misfit}. Both runs need the same spaces and network options."
        )
    backend.load_tensors(tensors)
    state.observations, state.returns = stored.observations, stored.returns
