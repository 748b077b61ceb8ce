"""Write a policy as one ONNX file, once onnxruntime has run it and agreed with `Policy.predict`."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo_mpi.base.moments import Moments
from ppo_mpi.base.streams import stream
from ppo_mpi.config.options import VERSION, Named
from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.nets.codecs import MASK_KEY, ActionLeaf, VectorLeaf
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.spaces import Path as LeafPath
from ppo_mpi.nets.spaces import leaves, nest, pick, space_to_json
from ppo_mpi.policy import Policy
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tools.outputs import output_file

OPSET = 18
STATE, NEXT_STATE = "state", "next_state"
# torch would take a size of 0 or 1 for a constant.
_TRACED_BATCH_SIZE = 2
# The check's batches. Neither has the size that the graph is traced with.
_BATCH_SIZES, _STEPS = (1, 33), 3
# As a share of the action's scale plus its size.
_TOLERANCE = 1e-3
# Rounding may settle a tie between two choices the other way.
_TIE_SHARE = 0.01
_ADVICE = (
    "A model must not branch on a tensor's values, must read the batch size as x.shape[0] and not "
    "as len(x), and must use operators that ONNX has."
)


class Agreement(NamedTuple):
    observations: int
    differing_choices: int
    largest_difference: float


def export_onnx(
    stored: StoredPolicy, path: Path, model: Named | None
) -> tuple[dict[str, list[str]], Agreement]:
    """Returns a description of each input and output, and the result of the check."""
    runtime = import_extra("onnxruntime", "export", "Exporting")
    import_extra("onnxscript", "export", "Exporting")
    spec = stored.model_spec(model=model)
    policy = Policy(spec, stored)
    raw = RawPolicy(spec, policy.module)
    samples = Samples(spec, raw.ports, stored.observations)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    with output_file(path) as partial:
        graph = _traced(raw, samples.draw(_TRACED_BATCH_SIZE))
        described = {"observation_space": space_to_json(policy.observation_space)}
        described |= {"action_space": stored.spec["action_space"]}
        described |= {"observations": raw.ports.observations, "actions": raw.ports.actions}
        graph.metadata_props.add(key="ppo_mpi", value=json.dumps(described))
        graph.producer_name, graph.producer_version = "ppo_mpi", VERSION
        content = graph.SerializeToString()
        with _runtime_errors_explained():
            session = runtime.InferenceSession(content, settings, ["CPUExecutionProvider"])
            agreement = check_export(session, policy, spec, raw.ports, samples)
        partial.write_bytes(content)
    sides = {"input": session.get_inputs(), "output": session.get_outputs()}
    return {side: list(map(_described, ports)) for side, ports in sides.items()}, agreement


class Ports(NamedTuple):
    """The names of the graph's inputs and outputs, with the leaf that each stands for."""

    observations: dict[str, LeafPath]
    actions: dict[str, LeafPath]
    # A mask that is part of the observation needs no input of its own.
    takes_mask: bool
    state_size: int

    @property
    def inputs(self) -> list[str]:
        return [*self.observations, *[MASK_KEY] * self.takes_mask, *[STATE] * bool(self.state_size)]

    @property
    def outputs(self) -> list[str]:
        return [*self.actions, *[NEXT_STATE] * bool(self.state_size)]


class RawPolicy(nn.Module):
    """It must equal `Policy.predict` on a batch. Arguments and results are in the ports' order."""

    def __init__(self, spec: ModelSpec, network: Any) -> None:
        super().__init__()
        self.network, self._spec = network, spec
        observation, action = spec.codecs.observation.of_policy, spec.codecs.action
        self.ports = Ports(
            _port_names(observation.space, "observation"),
            _port_names(action.space, "action"),
            spec.masked and not observation.has_mask,
            network.memory_size,
        )
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        ports, named = self.ports, dict(zip(self.ports.inputs, inputs, strict=True))
        obs = self._encoded({path: named[name] for name, path in ports.observations.items()})
        if ports.takes_mask:
            obs["mask"] = named[MASK_KEY]
        outputs = self.network(self._with_blanks(obs), named.get(STATE))
        rows = self.network.distribution.sample(outputs.params, None)
        action_leaves = self._spec.codecs.action.leaves
        actions = [_decoded(rows, action_leaves[path]) for path in ports.actions.values()]
        return (*actions, outputs.memory) if ports.state_size else tuple(actions)

    def _with_blanks(self, seen: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `ObservationCodec.with_blanks`."""
        codec, count = self._spec.codecs.observation, next(iter(seen.values())).shape[0]
        blanks = {i.key: torch.zeros(count, *i.shape) for i in codec.images if i.key not in seen}
        if missing := codec.features - codec.of_policy.features:
            parts = [seen["vector"]] if "vector" in seen else []
            blanks["vector"] = torch.cat([*parts, torch.zeros(count, missing)], 1)
        return seen | blanks

    def _encoded(self, raw: dict[LeafPath, Tensor]) -> dict[str, Tensor]:
        """As `ObservationCodec.encode_batch`."""
        codec, obs = self._spec.codecs.observation.of_policy, {}
        if codec.features:
            obs["vector"] = torch.cat([_features(raw[x.path], x) for x in codec.vectors], 1)
        for image in codec.images:
            obs[image.key] = raw[image.path].float().permute(image.axes).reshape(-1, *image.shape)
        if codec.has_mask:
            stack = self._spec.config.frame_stack
            parts = [values for path, values in raw.items() if path[0] == MASK_KEY]
            newest = [part.float().reshape(part.shape[0], stack, -1)[:, -1] for part in parts]
            obs["mask"] = torch.cat(newest, 1) != 0
        return obs


def _features(values: Tensor, leaf: VectorLeaf) -> Tensor:
    values = values.reshape(values.shape[0], int(np.prod(leaf.space.shape)))
    if leaf.shift is None:
        return values.float()
    space = leaf.space
    sizes = np.ravel(space.nvec if hasattr(space, "nvec") else space.n).astype(np.int64)
    # A one-hot column is 1 where the value that it belongs to equals the column's own.
    owner = np.repeat(np.arange(len(sizes)), sizes)
    own_value = np.arange(len(owner)) - leaf.shift[owner].astype(np.int64)
    return (values.long().index_select(1, torch.tensor(owner)) == torch.tensor(own_value)).float()


def _decoded(rows: Tensor, leaf: ActionLeaf) -> Tensor:
    """As `ActionLeaf.decode`."""
    space, values, offset = leaf.space, rows[:, leaf.columns], torch.tensor(leaf.offset)
    if leaf.scale is None:
        values = values.long() + offset
    else:
        values = offset + torch.tensor(leaf.scale) * (values.tanh() if leaf.squashed else values)
        # Many runtimes have no float64, so only a space that needs it brings it into the graph.
        wide = torch.float64 if space.dtype == np.float64 else torch.float32
        low, high = (torch.tensor(np.ravel(bound)).to(wide) for bound in (space.low, space.high))
        values = torch.minimum(torch.maximum(values.to(wide), low), high)
    return values.to(getattr(torch, space.dtype.name)).reshape(-1, *space.shape)


def _port_names(space: Any, role: str) -> dict[str, LeafPath]:
    names: dict[str, LeafPath] = {}
    for path, _ in leaves(space, role):
        name = ".".join([role, *map(str, path)])
        while name in names:  # the key "a.b" beside the key "b" inside "a"
            name += "_"
        names[name] = path
    return names


def _traced(raw: RawPolicy, example: dict[str, np.ndarray]) -> Any:
    inputs = tuple(torch.from_numpy(example[name]) for name in raw.ports.inputs)
    # With no bound, torch 2.6 fails to prove that the size fits 64 bits, and fixes it at the
    # example's. The file does not keep the bound.
    batch = torch.export.Dim("batch", max=2**31 - 1)
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                raw,
                inputs,
                input_names=raw.ports.inputs,
                output_names=raw.ports.outputs,
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"torch cannot export this network: {cause} {_ADVICE}") from error
    assert program
    model = program.model_proto
    # The exporter's notes hold stack traces, with the paths of this machine.
    graph: Any = model.graph
    for part in graph, *graph.node, *graph.input, *graph.output, *graph.value_info:
        del part.metadata_props[:]
    traced_name = graph.input[0].type.tensor_type.shape.dim[0].dim_param  # "s0" in torch 2.6
    for value in *graph.input, *graph.output, *graph.value_info:
        for axis in value.type.tensor_type.shape.dim:
            if traced_name and axis.dim_param == traced_name:
                axis.dim_param = "batch"
    return model


def _described(port: Any) -> str:
    kind = port.type.removeprefix("tensor(").removesuffix(")")
    kind = {"float": "float32", "double": "float64"}.get(kind, kind)
    return f"{port.name}: {kind} [{', '.join(map(str, port.shape))}]"


@contextmanager
def _runtime_errors_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # onnxruntime's errors have no base class of their own.
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        cause = " ".join(str(error).split())
        raise UsageError(f"onnxruntime cannot run this network: {cause} {_ADVICE}") from None


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of torch's own internals, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


class Samples:
    """Random inputs, spread like those of training where the policy knows their moments."""

    def __init__(self, spec: ModelSpec, ports: Ports, moments: Moments) -> None:
        self._spec, self._ports, self._rng = spec, ports, stream(0, "export")
        codec = spec.codecs.observation.of_policy
        self._spaces = dict(leaves(copy.deepcopy(codec.space), "observation"))
        for space in self._spaces.values():
            space.seed(int(self._rng.integers(2**31)))
        known = codec.vectors if moments.weight else []
        self._moments = {
            x.path: (moments.mean[x.columns], moments.deviation[x.columns]) for x in known
        }

    def draw(self, count: int) -> dict[str, np.ndarray]:
        ports = self._ports
        inputs = {name: self._leaf(path, count) for name, path in ports.observations.items()}
        if ports.takes_mask:
            inputs[MASK_KEY] = self._mask(count)
        elif self._spec.codecs.observation.has_mask:
            mask, stack = self._mask(count), self._spec.config.frame_stack
            for name in (n for n, path in ports.observations.items() if path[0] == MASK_KEY):
                frames = inputs[name].reshape(count, stack, -1)
                frames[:, -1], mask = np.split(mask, [frames.shape[2]], axis=1)
        if ports.state_size:
            inputs[STATE] = np.zeros((count, ports.state_size), np.float32)
        return inputs

    def _leaf(self, path: Any, count: int) -> np.ndarray:
        space = self._spaces[path]
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            return np.array([space.sample() for _ in range(count)], space.dtype)
        mean, deviation = self._moments.get(path, (0, 1))
        values = mean + deviation * self._rng.standard_normal((count, space.low.size))
        return values.reshape(count, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def _mask(self, count: int) -> np.ndarray:
        draws = [self._rng.random((count, size)) for size in self._spec.codecs.action.sizes]
        return np.concatenate([(d > 0.5) | (d == d.max(1, keepdims=True)) for d in draws], axis=1)


def check_export(
    session: Any, policy: Policy, spec: ModelSpec, ports: Ports, samples: Samples
) -> Agreement:
    """Several steps in a row, so that a recurrent policy's state is checked too."""
    choices = differing = 0
    largest = worst_share = 0.0
    for count in _BATCH_SIZES:
        policy.reset()
        carried: dict[str, np.ndarray] = {}
        for _ in range(_STEPS):
            inputs = samples.draw(count) | carried
            outputs = dict(zip(ports.outputs, session.run(ports.outputs, inputs), strict=True))
            carried = {STATE: outputs[NEXT_STATE]} if ports.state_size else {}
            by_path = {path: inputs[name] for name, path in ports.observations.items()}
            observation = nest(policy.observation_space, by_path.__getitem__)
            expected = policy.predict(observation, action_mask=inputs.get(MASK_KEY))
            for name, path in ports.actions.items():
                found, wanted = outputs[name], pick(expected, path)
                if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                    raise _disagrees(f"{name} is {found.dtype} of shape {found.shape}")
                scale = spec.codecs.action.leaves[path].scale
                if scale is None:
                    choices += found.size
                    differing += int((found != wanted).sum())
                    continue
                gap = np.nan_to_num(np.abs(found.astype(float) - wanted), nan=np.inf)
                size = scale.reshape(wanted.shape[1:]) + np.abs(wanted) + 1e-30
                largest = max(largest, float(gap.max(initial=0)))
                worst_share = max(worst_share, float((gap / size).max(initial=0)))
    if differing > _TIE_SHARE * choices:
        raise _disagrees(f"{differing} of {choices} discrete choices differ")
    if worst_share > _TOLERANCE:
        raise _disagrees(f"actions differ by up to {largest:.3g}")
    return Agreement(_STEPS * sum(_BATCH_SIZES), differing, largest)


def _disagrees(how: str) -> UsageError:
    return UsageError(
        f"In onnxruntime the graph disagrees with load_policy: {how}. Nothing was written. A model "
        "that draws random numbers, or keeps state of its own, cannot be exported."
    )
