import numpy as np
import onnxruntime
import pytest
import torch

from ppo_mpi import UsageError, evaluate_policy, export, load_policy
from tests.support.runs import rows, summary, tiny
from tests.support.seams import Wager


def test_a_gru_learns_with_a_hidden_key_that_reaches_no_action_and_no_export():
    memory = {
        "recurrent": "gru",
        "memory_size": 16,
        "chunk_steps": 4,
        "num_envs": 32,
        "batch_size": 128,
    }
    options = {"lr": 0.01, "gamma": 1, "gae_lambda": 1, "total_steps": 8192}
    tiny("run", env=Wager, critic_keys=["prize"], **memory | options).fit()
    # The prize is nearly all of the return's variance.
    assert rows("run", "metrics")[-1]["explained_variance"] > 0.9

    assert export.main(["run", "--onnx", "policy.onnx"]) == 0
    session = onnxruntime.InferenceSession("policy.onnx")
    assert [port.name for port in session.get_inputs()] == ["observation.seen", "state"]
    policy, state = load_policy("run"), np.zeros((2, 32), np.float32)
    episodes = [np.float32([[-(t == 0), t / 4], [t == 0, t / 4]]) for t in range(4)]
    for seen in episodes:
        action, state = session.run(None, {"observation.seen": seen, "state": state})
    assert action.tolist() == [0, 1]
    for hidden in {}, {"prize": np.full((2, 1), -2.0)}, {"prize": np.full((2, 1), np.nan)}:
        policy.reset()
        assert [policy.predict({"seen": seen} | hidden) for seen in episodes][-1].tolist() == [0, 1]
    assert set(evaluate_policy("run", 12)["returns"]) == {-1, 3}


def keys_of_model(observation_space, action_space):
    class Joined(torch.nn.Linear):
        def forward(self, obs):
            assert obs.keys() == observation_space.keys()
            return super().forward(torch.cat(list(obs.values()), -1))

    return Joined(sum(part.shape[0] for part in observation_space.values()), 4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": keys_of_model},
        {"env_kwargs": {"image": True}, "critic_keys": ["camera", "prize"]},
    ],
    ids=["mlp", "own model", "image"],
)
def test_a_critic_key_moves_the_value_and_not_the_policy(options):
    trainer = tiny("run", env=Wager, total_steps=128, **{"critic_keys": ["prize"]} | options)
    trainer.fit()
    env = Wager(**options.get("env_kwargs", {}))
    obs, _ = env.reset(seed=0)
    changed = obs | {key: 1 - obs[key] for key in trainer.critic_keys}
    encoded = trainer.model.spec.codecs.observation.encode_each([obs, changed])
    outputs = trainer.model({key: torch.tensor(array) for key, array in encoded.items()})
    torch.testing.assert_close(outputs.params[0], outputs.params[1], atol=1e-7, rtol=0)
    assert abs(outputs.value[0] - outputs.value[1]) > 1e-3


def test_both_backends_train_alike_with_a_critic_key():
    losses = []
    for backend in "fused", "torch":
        tiny(
            backend, env=Wager, critic_keys=["prize"], backend=backend, normalize_obs=True, lr=0.01
        ).fit()
        losses.append(
            [row[name] for row in rows(backend, "epochs") for name in ("loss_value", "entropy")]
        )
        assert summary(backend)["backend"] == backend
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"critic_keys": ["price"]}, "'price'.*prize, seen"),
        ({"critic_keys": ["prize", "seen"]}, "nothing to see"),
        ({"critic_keys": ["prize"], "env": "CartPole-v1"}, "needs a Dict observation"),
        ({"critic_keys": ["prize"], "networks": "shared"}, "critic_keys.*networks=shared"),
    ],
)
def test_critic_keys_that_cannot_work_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **{"env": Wager} | options).fit()
