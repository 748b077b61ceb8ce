"""Policy files: the weights and the normaliser, with what is needed to build the network."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_mpi.base.bundles import NOTED, read_bundle, write_bundle
from ppo_mpi.base.encoding import Arrays, decode, encode
from ppo_mpi.base.files import BEST_POLICY, CONFIG, POLICY, holds_run
from ppo_mpi.base.moments import Moments
from ppo_mpi.config.files import read_config, storable
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.config.sharing import revealed, shareable
from ppo_mpi.config.trust import Origin
from ppo_mpi.errors import UsageError, verbatim
from ppo_mpi.learn.state import Call, PolicyState
from ppo_mpi.nets.backend import Trainable
from ppo_mpi.nets.codecs import Codecs
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.spaces import leaves

_OF_CALLS = "call_envs:"
_OF_NETWORKS = [name for name, option in OPTIONS.items() if option.builds == "network"]


@dataclass(frozen=True)
class StoredPolicy:
    tensors: Arrays
    spec: dict[str, Any]
    # A warm start goes on from these, so that its first rollout does not replace the normalisers.
    observations: Moments
    returns: Moments
    # Of one that was read from a file.
    origin: Origin | None = None
    # Those of `call_envs` that made the task what it was for this policy.
    calls: Sequence[Call] = ()

    @classmethod
    def of(cls, policy: PolicyState, spec: ModelSpec) -> "StoredPolicy":
        tensors = {name: array.copy() for name, array in policy.backend.tensors().items()}
        changed = policy.backend.state_dict().get("settings", {})
        settings = {
            name: value for name, value in changed.items() if not name.endswith(".training")
        }
        described = spec.stored | ({"settings": encode(settings, {})} if settings else {})
        return cls(tensors, described, policy.observations, policy.returns)

    @classmethod
    def joined(cls, policies: dict[str, "StoredPolicy"], agents: dict[str, str]) -> "StoredPolicy":
        """Several policies as one file. `agents` names each agent's policy."""
        tensors = {f"{p}/{k}": a for p, own in policies.items() for k, a in own.tensors.items()}
        described = {name: own._description() for name, own in policies.items()}
        return cls(tensors, {"agents": agents, "policies": described}, Moments(), Moments())

    @property
    def agents(self) -> dict[str, str]:
        """Each agent's policy; empty for a run in a single agent's environment."""
        return self.spec.get("agents", {})

    @property
    def members(self) -> list["StoredPolicy"]:
        return [self.of_policy(name) for name in self.spec["policies"]] if self.agents else [self]

    def of_policy(self, name: str) -> "StoredPolicy":
        parts = ((key.rpartition("/"), array) for key, array in self.tensors.items())
        tensors = {key: array for (policy, _, key), array in parts if policy == name}
        own = self._from_description(tensors, self.spec["policies"][name])
        return replace(own, origin=self.origin)

    def of_agent(self, agent: object = None) -> "StoredPolicy":
        """By an agent's name or a policy's. With one policy, neither is needed."""
        if agent is None and len(members := self.members) == 1:
            return members[0]
        if not self.agents:
            raise UsageError(
                f"The run has no agent {agent!r}: it trained a single one. Leave it out."
            )
        name = self.agents.get(str(agent), str(agent))
        if agent is None or name not in self.spec["policies"]:
            fault = "several policies" if agent is None else f"no agent {agent!r}"
            raise UsageError(
                f"The run has {fault}. Name one of its agents, with --agent: "
                f"{', '.join(self.agents)}."
            )
        return self.of_policy(name)

    def write(self, path: Path) -> None:
        arrays = Arrays()
        calls = {"call_envs": encode(self.calls, arrays, _OF_CALLS)} if self.calls else {}
        write_bundle(path, self.tensors | arrays, self._description() | shareable(calls))

    def write_for_user(self, path: Path, rank: int) -> None:
        """All ranks may at once: their weights are equal, and each replaces the file whole."""
        own = path.with_name(f".{path.name}.{rank}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.write(own)
            own.replace(path)
        except OSError as error:
            with suppress(OSError):
                own.unlink()
            raise UsageError(
                f"Cannot write {path}: {error.strerror}. Name a file such as policy.safetensors."
            ) from None

    @classmethod
    def read(cls, path: Path, best: bool = False, trust: bool = False) -> "StoredPolicy":
        """`path` is a policy file or a run folder."""
        file = _policy_file(path, best)
        tensors, found = read_bundle(file, "policy")
        if "lm" in found["policy"]:
            raise _text_run(file.parent)
        origin = Origin.of(file, trust, NOTED in found)
        calls = decode(revealed({"call_envs": found.get("call_envs", [])})["call_envs"], tensors)
        tensors = {name: own for name, own in tensors.items() if not name.startswith(_OF_CALLS)}
        return replace(cls._from_description(tensors, found), origin=origin, calls=calls)

    def _description(self) -> dict[str, Any]:
        moments = {
            name: [np.asarray(part).tolist() for part in getattr(self, name)]
            for name in ("observations", "returns")
        }
        return {"policy": self.spec} | moments

    @classmethod
    def _from_description(cls, tensors: Arrays, found: dict[str, Any]) -> "StoredPolicy":
        weight, mean, variance = found["observations"]
        observations = Moments(weight, np.array(mean), np.array(variance))
        return cls(tensors, found["policy"], observations, Moments(*found["returns"]))

    def model_spec(self, with_env: bool = False, **given: Any) -> ModelSpec:
        """To build the network from, and `with_env` the environment too. Options that are given,
        and not None, replace the stored ones.
        """
        given = {name: value for name, value in given.items() if value is not None}
        spec = ModelSpec.from_json(self.spec, **given)
        if self.origin:
            options = storable(spec.config)
            self.origin.check(options if with_env else {n: options[n] for n in _OF_NETWORKS}, given)
        if is_placeholder(spec.config.model):
            raise UsageError(
                f"This run's model is {spec.config.model}, which cannot be imported by name. "
                "Name it with --model module:factory."
            )
        return spec

    def load_into(self, backend: Trainable) -> None:
        if misfit := first_misfit(self.tensors, backend.tensors()):
            raise UsageError(
                f"The policy does not fit the network: {misfit}. "
                "Use the model that it was trained with."
            )
        backend.load_tensors(self.tensors)
        if "settings" in self.spec:  # attributes that a callback changed
            backend.load_state_dict({"settings": decode(self.spec["settings"], {})})


def first_misfit(stored: Arrays, own: Arrays) -> str | None:
    for name in own | stored:
        there, here = (side[name].shape if name in side else "absent" for side in (stored, own))
        if there != here:
            return f"{name} is {there} in the file and {here} in the network"
    return None


def check_spaces(trained: Codecs, found: Codecs, where: str) -> None:
    """A stored policy plays only in the spaces that it was trained on."""
    if role := misfit_role(trained, found):
        then, now = (getattr(codecs, role).space for codecs in (trained, found))
        raise UsageError(
            f"The policy was trained on the {role} space {then}, but {where} has {now}. "
            "Use the environment that it trained in."
        )


def misfit_role(trained: Codecs, found: Codecs) -> str | None:
    """Which of the two spaces differs, if one does."""
    for role in "observation", "action":
        if not _alike(getattr(trained, role).space, getattr(found, role).space, role):
            return role
    # Boxes of one shape are read as images or as vectors by their type.
    then, now = ([image.path for image in own.observation.images] for own in (trained, found))
    return None if then == now else "observation"


def _alike(first: Any, second: Any, role: str) -> bool:
    """An observation Box's bounds do not enter the policy, so they may differ."""
    ours, theirs = (
        [
            (path, leaf.shape if role == "observation" and isinstance(leaf, Box) else leaf)
            for path, leaf in leaves(space, role)
        ]
        for space in (first, second)
    )
    return ours == theirs


def _policy_file(path: Path, best: bool) -> Path:
    verbatim(str(path.absolute()))
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a run folder or a policy file.")
    if not path.is_dir():
        if best and path.name != BEST_POLICY:
            raise UsageError(f"best picks a policy in a run folder, but {path} is a file.")
        return path
    if is_text_run(path):
        raise _text_run(path)
    file = path / (BEST_POLICY if best else POLICY)
    if file.exists():
        return file
    if not holds_run(path):
        raise UsageError(f"There is no run in {path}. Name a run folder or a policy file.")
    raise UsageError(
        f"{path} holds no {file.name}, which a run writes once it has started. "
        "Ask a live run for one with: ppo-mpi control RUN checkpoint"
    )


def is_text_run(folder: Path) -> bool:
    with suppress(UsageError):  # the policy does not depend on this file
        return holds_run(folder) and bool(read_config(folder / CONFIG).get("lm"))
    return False


def _text_run(folder: Path) -> UsageError:
    return UsageError(
        f"{folder} is a text run, which has no policy for an environment. Load its model with "
        f"transformers: AutoModelForCausalLM.from_pretrained({str(folder / 'model')!r})."
    )
