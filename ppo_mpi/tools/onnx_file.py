"""Write a policy as one ONNX file, once it has passed its check."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppo_mpi.config.options import VERSION, Named
from ppo_mpi.errors import UsageError, import_extra
from ppo_mpi.nets.spaces import space_to_json
from ppo_mpi.policy import Policy
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tools.onnx_check import Agreement, Samples, check_export
from ppo_mpi.tools.onnx_graph import RawPolicy
from ppo_mpi.tools.outputs import check_output, output_file

OPSET = 18
# torch would take a size of 0 or 1 for a constant.
_TRACED_BATCH_SIZE = 2
_ADVICE = (
    "A model must not branch on a tensor's values, must read the batch size as x.shape[0] and not "
    "as len(x), and must use operators that ONNX has."
)


def export_onnx(
    run: Path, path: Path, best: bool = False, model: Named | None = None, agent: str | None = None
) -> tuple[dict[str, list[str]], Agreement]:
    """Returns a description of each input and output, and the result of the check."""
    check_output(path, "--onnx", (".onnx",))
    stored = StoredPolicy.read(run, best).of_agent(agent)
    runtime = import_extra("onnxruntime", "export", "Exporting")
    import_extra("onnxscript", "export", "Exporting")
    spec = stored.model_spec(model=model)
    policy = Policy(spec, stored)
    raw = RawPolicy(spec, policy.module)
    samples = Samples(spec, raw.ports, stored.observations)
    with output_file(path) as partial:
        graph = _traced(raw, samples.draw(_TRACED_BATCH_SIZE))
        described = {"observation_space": space_to_json(policy.observation_space)}
        described |= {"action_space": stored.spec["action_space"]}
        described |= {"observations": raw.ports.observations, "actions": raw.ports.actions}
        graph.metadata_props.add(key="ppo_mpi", value=json.dumps(described))
        graph.producer_name, graph.producer_version = "ppo_mpi", VERSION
        content = graph.SerializeToString()
        with _runtime_errors_explained():
            session = _session(runtime, content)
            agreement = check_export(session, policy, spec, raw.ports, samples)
        partial.write_bytes(content)
    sides = {"input": session.get_inputs(), "output": session.get_outputs()}
    return {side: list(map(_described, ports)) for side, ports in sides.items()}, agreement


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


def _session(runtime: Any, content: bytes) -> Any:
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return runtime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])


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
