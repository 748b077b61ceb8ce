import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.vector.utils import batch_space

from ppo_mpi import UsageError, export, load_policy
from ppo_mpi.tools import onnx_file
from tests.support import shipping
from tests.support.jobs import ROOT, python
from tests.support.shipping import opinionated, sampled


def exported(run, *flags):
    assert export.main([str(run), "--onnx", "out/policy.onnx", *flags]) == 0
    return onnxruntime.InferenceSession("out/policy.onnx")


def batch_of(space, count):
    space = batch_space(space, count)
    space.seed(count)
    return space.sample()


def test_nested_spaces_go_from_raw_observations_to_actions_at_any_batch_size():
    run = opinionated(sampled("a", "everything", normalize_obs=True), 100)
    session, policy = exported(run), load_policy(run)
    for count in 1, 2, 40:
        raw = batch_of(policy.observation_space, count)
        inputs = {f"observation.{key}": raw[key] for key in ("camera", "dials", "température")}
        inputs |= {"observation.arm.0": raw["arm"][0], "observation.arm.1": raw["arm"][1]}
        found = session.run(None, inputs | {"observation.arm.0_": raw["arm.0"]})
        wanted = policy.predict(raw)
        wanted = [wanted["gear"], *wanted["grip"], wanted["push"], wanted["switches"]]
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3, strict=True)
    assert sum(len(np.unique(part, axis=0)) > 1 for part in found) >= 3
    assert [port.name for port in session.get_outputs()] == [
        f"action.{name}" for name in ("gear", "grip.0", "grip.1", "push", "switches")
    ]
    described = json.loads(session.get_modelmeta().custom_metadata_map["ppo_mpi"])
    assert described["observations"]["observation.arm.0_"] == ["arm.0"]


def test_the_file_stands_alone_and_runs_without_torch(capsys):
    run = opinionated(sampled("a", "torque", normalize_obs=True), 100)
    exported(run)
    assert "observation: float32 [batch, 3]" in capsys.readouterr().out
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    onnx.checker.check_model("out/policy.onnx", full_check=True)
    assert str(ROOT).encode() not in Path("out/policy.onnx").read_bytes()
    raw = [[0.1, -0.2, 0.3], [1, 1, -1], [-1e6, 0, 1e6]]
    script = (
        "import sys; sys.modules.update(torch=None, ppo_mpi=None, gymnasium=None)\n"
        "import numpy, onnxruntime\n"
        "session = onnxruntime.InferenceSession('out/policy.onnx')\n"
        f"print(session.run(['action'], {{'observation': numpy.float32({raw})}})[0].tolist())"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), load_policy(run).predict(raw), atol=1e-4)


def test_recurrent_state_goes_in_and_out_and_a_mask_is_an_input():
    run = opinionated(sampled("a", "choices", masked=True, recurrent="lstm", chunk_steps=4))
    session, policy, rng = exported(run), load_policy(run), np.random.default_rng(0)
    assert [port.name for port in session.get_inputs()] == ["observation", "action_mask", "state"]
    state = blank = np.zeros((20, session.get_inputs()[2].shape[1]), np.float32)
    for step in range(5):
        raw, mask = rng.uniform(-1, 1, (20, 3)).astype(np.float32), rng.random((20, 5)) < 0.6
        mask[:, step], starts = True, rng.random(20) < 0.2
        inputs = {"observation": raw, "action_mask": mask}
        action, state = session.run(None, inputs | {"state": state * ~starts[:, None]})
        assert mask[np.arange(20), action].all()
        wanted = policy.predict(raw, action_mask=mask, episode_start=starts)
        np.testing.assert_array_equal(action, wanted)
    assert (session.run(["action"], inputs | {"state": blank})[0] != action).any()


def test_stacked_frames_are_exported_with_a_gru():
    options = {"frame_stack": 3, "encoder": "nature", "recurrent": "gru", "chunk_steps": 4}
    run = opinionated(sampled("a", "screen", **options))
    session, policy = exported(run), load_policy(run)
    raw = batch_of(policy.observation_space, 30)
    state = np.zeros((30, 64), np.float32)
    action, next_state = session.run(None, {"observation": raw, "state": state})
    np.testing.assert_array_equal(action, policy.predict(raw))
    # Noise images all look alike to the head, but the state tells each one's pixels apart.
    np.testing.assert_allclose(next_state, policy._memory, atol=1e-5)
    assert next_state.std(axis=0).max() > 1e-3


def test_the_small_encoder_is_exported():
    run = opinionated(
        sampled("a", "screen", encoder="small", hidden=(4,), recurrent="gru", chunk_steps=4)
    )
    session, policy = exported(run), load_policy(run)
    raw, state = batch_of(policy.observation_space, 30), np.zeros((30, 64), np.float32)
    action, next_state = session.run(None, {"observation": raw, "state": state})
    np.testing.assert_array_equal(action, policy.predict(raw))
    np.testing.assert_allclose(next_state, policy._memory, atol=1e-4)
    assert next_state.std(axis=0).max() > 1e-3


def test_of_stacked_masks_in_the_observation_the_newest_counts():
    session = exported(sampled("a", "board", frame_stack=2), "--best")
    masks = np.stack([np.ones((5, 5)), np.eye(5)], 1).astype(np.int8)
    inputs = {"observation.action_mask": masks, "observation.board": np.zeros((5, 2, 3), "f4")}
    assert session.run(None, inputs)[0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("kind", "message"), [("torque", "differ by"), ("cells", "choices differ")]
)
def test_a_graph_that_acts_otherwise_is_not_written(kind, message, monkeypatch):
    run = opinionated(sampled("a", kind), 100)
    features = onnx_file._features
    monkeypatch.setattr(onnx_file, "_features", lambda *leaf: features(*leaf).flip(1))
    Path("policy.onnx").write_text("older")
    with pytest.raises(UsageError, match=message):
        export.main([str(run), "--onnx", "policy.onnx"])
    assert Path("policy.onnx").read_text() == "older"


def test_a_users_model_is_exported_unless_it_branches_or_fixes_the_batch_size(capfd):
    run = opinionated(sampled("a", "torque", model=shipping.linear_model), 30)
    raw = np.float32([[0.5, 0, -1]])
    found = exported(run).run(None, {"observation": raw})[0]
    np.testing.assert_allclose(found, load_policy(run).predict(raw), atol=1e-4)
    for model in "branching_model", "counting_model":
        with pytest.raises(UsageError, match=r"must not branch.*len\(x\)"):
            exported(run, "--model", f"tests.support.shipping:{model}")
    assert capfd.readouterr().err == ""


def test_a_runs_own_file_cannot_be_the_output():
    with pytest.raises(UsageError, match=r"must end in \.onnx"):
        export.main([str(sampled("a", "cells")), "--onnx", "a/policy.safetensors"])
