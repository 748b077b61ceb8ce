"""Warm starts from models that Stable-Baselines3 itself trains and saves."""

import base64
import json
import os
import pickle
import zipfile
from functools import partial, reduce
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.numpy import save_file
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.tasks.policy_file import StoredPolicy
from tests.support.runs import assert_same_run, tiny

VECTOR = spaces.Box(-30, 50, (3,))
UNEVEN = spaces.Box(np.float32([0, -0.5]), np.float32([10, 0.1]))
BOTH = spaces.Dict({"b": VECTOR, "a": spaces.Box(0, 1, (2,))})


class Noise(gym.Env):
    def __init__(self, observations=VECTOR, actions=UNEVEN):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


def trained(make, normalized=False, use_sde=False, **policy):
    env = DummyVecEnv([make])
    env = VecNormalize(env) if normalized else env
    kind = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    sizes = {"n_steps": 16, "batch_size": 16, "n_epochs": 3, "learning_rate": 0.03}
    model = PPO(kind, env, seed=0, use_sde=use_sde, policy_kwargs=policy, **sizes).learn(16)
    model.save("model.zip")
    return model, env


def started(env, **options):
    """The policy as the run began: one step that moves nothing, before the normaliser's update."""
    sizes = {"num_envs": 2, "rollout_steps": 4, "batch_size": 8, "epochs": 1, "total_steps": 8}
    trainer = Trainer(env, warm_start="model.zip", lr=0, quiet=True, **sizes | options)
    trainer.fit(lambda trainer, *_: trainer.save_policy("start.safetensors"))
    return load_policy("start.safetensors")


def assert_same_actions(model, policy, normalize=lambda observation: observation):
    policy.observation_space.seed(1)
    observations = [policy.observation_space.sample() for _ in range(40)]
    theirs = [model.predict(normalize(o), deterministic=True)[0] for o in observations]
    assert len(np.unique(theirs, axis=0)) > 1
    np.testing.assert_allclose([policy.predict(o) for o in observations], theirs, atol=2e-5)


@pytest.mark.parametrize(
    ("observations", "actions", "policy"),
    [
        (VECTOR, spaces.Discrete(3), {}),
        (VECTOR, UNEVEN, {"net_arch": [8, 5], "activation_fn": torch.nn.ReLU}),
        (spaces.Discrete(9), spaces.MultiDiscrete([2, 4]), {"net_arch": {"pi": [8], "vf": [4, 4]}}),
        (VECTOR, spaces.Discrete(3), {"net_arch": {"pi": [8], "vf": []}}),
        (BOTH, spaces.MultiBinary(3), {"net_arch": [8]}),
        (VECTOR, UNEVEN, {"net_arch": [8], "use_sde": True}),
    ],
)
def test_a_warm_start_acts_as_the_model_did(observations, actions, policy):
    model, _ = trained(lambda: Noise(observations, actions), **policy)
    assert_same_actions(model, started(lambda: Noise(observations, actions)))


@pytest.mark.parametrize("net_arch", [[8], {"pi": [4, 4], "vf": [16]}])
def test_the_models_network_beats_the_preset_and_keeps_its_values_and_its_noise(net_arch):
    model, _ = trained(lambda: gym.make("Pendulum-v1"), net_arch=net_arch)
    assert_same_actions(model, started("Pendulum-v1"))
    ours, theirs = StoredPolicy.read(Path("start.safetensors")).tensors, model.policy
    # Pendulum's torque reaches 2.
    assert 2 * np.exp(ours["distribution.log_std"]) == pytest.approx(theirs.log_std.exp().item())
    x = np.float32([0.6, -0.8, 3])
    layer = "value_trunk.encoder.vector.0"
    features = np.tanh(ours[f"{layer}.weight"] @ x + ours[f"{layer}.bias"])
    value = ours["value_head.weight"] @ features + ours["value_head.bias"]
    assert value == pytest.approx(theirs.predict_values(torch.tensor(x[None])).item(), abs=1e-5)


@pytest.mark.parametrize(("observations", "file"), [(VECTOR, "model"), (BOTH, "vecnormalize")])
def test_vecnormalize_statistics_are_asked_for_and_then_used(observations, file):
    model, env = trained(lambda: Noise(observations), normalized=True, net_arch=[8])
    with pytest.raises(UsageError, match=r"trained under VecNormalize.* at model\.pkl"):
        started(lambda: Noise(observations))
    env.save(f"{file}.pkl")
    assert_same_actions(model, started(lambda: Noise(observations)), env.normalize_obs)
    assert StoredPolicy.read(Path("start.safetensors")).returns.weight == env.ret_rms.count + 8


class Scripted(Noise):
    """Every episode is the same five steps."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=0)

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 20.0, self.steps == 5, False, {}


def stack(frames, order=None):
    return partial(VecFrameStack, n_stack=frames, channels_order=order)


GRID, PIXELS = spaces.Box(1, 5, (2, 4)), spaces.Box(0, 255, (4, 5, 3), np.uint8)
UNSORTED = spaces.Dict([("b", VECTOR), ("a", GRID)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("observations", "wrappers", "options"),
    [
        (VECTOR, [stack(3)], {"frame_stack": 3}),
        (VECTOR, [stack(4), VecNormalize], {"backend": "torch"}),
        (VECTOR, [partial(VecNormalize, clip_obs=0.7), stack(4)], {"frame_stack": 4}),
        (VECTOR, [partial(VecNormalize, norm_obs=False)], {"normalize_reward": False}),
        (GRID, [stack(2)], {"frame_stack": 2}),
        (GRID, [VecNormalize, stack(3, "first")], {}),
        (UNSORTED, [VecNormalize, stack(2)], {}),
        (UNSORTED, [stack(3), VecNormalize], {}),
        (PIXELS, [stack(2)], {}),
    ],
)
def test_the_first_rollout_has_the_models_outputs_at_every_step(observations, wrappers, options):
    make = partial(Scripted, observations, spaces.Discrete(3))
    env = reduce(lambda inner, wrapper: wrapper(inner), wrappers, DummyVecEnv([make]))
    kind = "MultiInputPolicy" if observations is UNSORTED else "MlpPolicy"
    sizes = {"n_steps": 16, "batch_size": 16, "n_epochs": 3, "learning_rate": 0.03}
    model = PPO(kind, env, seed=0, policy_kwargs={"net_arch": [8]}, **sizes).learn(16)
    model.save("model.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save("model.pkl")
        normalizer.training = False

    ours = {}

    def record(rollout):
        ours.update({name: rollout[name][0] for name in ("action", "logp", "value")})
        return {}

    sizes = {"num_envs": 1, "rollout_steps": 12, "epochs": 1, "total_steps": 12}
    trainer = Trainer(make, warm_start="model.zip", extra_reward=record, **sizes | options)
    trainer.fit()
    scale = normalizer.ret_rms.var**0.5 if normalizer and not trainer.normalize_reward else 1
    assert trainer.normalize_reward == options.get("normalize_reward", bool(normalizer))
    seen = model.env.reset()
    for action, logp, value in zip(*ours.values(), strict=True):
        given = model.policy.obs_to_tensor(seen)[0], torch.tensor(action).long().reshape(1)
        their_value, their_logp, _ = model.policy.evaluate_actions(*given)
        assert logp == pytest.approx(their_logp.item(), abs=1e-5)
        assert value == pytest.approx(their_value.item() * scale, abs=1e-4)
        seen = model.env.step([0])[0]


def test_a_model_that_had_gymnasiums_frame_stack_keeps_that_padding():
    model, _ = trained(lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4))
    assert_same_actions(model, started("CartPole-v1", frame_stack=4, out="run"))
    assert Trainer(resume="run").frame_padding == ()


def test_a_stacked_model_resumes_and_is_evaluated_with_its_padding():
    env = VecFrameStack(VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")])), 2)
    PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1).learn(16).save("model.zip")
    env.venv.save("model.pkl")
    options = {"warm_start": "model.zip", "hidden": (64, 64)}
    tiny("whole", total_steps=256, **options).fit()
    tiny("halves", total_steps=128, **options).fit()
    tiny("halves", resume="halves", total_steps=256, **options).fit()
    assert_same_run("whole", "halves")
    stored = StoredPolicy.read(Path("whole")).model_spec().config
    assert (stored.frame_stack, stored.frame_padding) == (2, tuple(env.venv.obs_rms.mean))


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_is_run():
    model, _ = trained(Noise, net_arch=[8])
    with zipfile.ZipFile("model.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def save(**changed):
        with zipfile.ZipFile("model.zip", "w") as archive:
            for name, content in (members | changed).items():
                archive.writestr(name, content)

    data = json.loads(members["data"])
    for name in "policy_class", "action_space":
        data[name][":serialized:"] = base64.b64encode(pickle.dumps(MakesFolder())).decode()
    save(data=json.dumps(data))
    assert_same_actions(model, started(Noise))
    torch.save({"log_std": MakesFolder()}, "weights.pth")
    save(**{"policy.pth": Path("weights.pth").read_bytes()})
    with pytest.raises(UsageError, match="cannot be read as a Stable-Baselines3 model"):
        started(Noise)
    assert not Path("ran").exists()


def test_a_model_that_cannot_act_the_same_here_is_refused_by_name():
    trained(Noise, net_arch=[8])
    with pytest.raises(UsageError, match=r"has hidden=\(8,\), and this run has hidden=\(4,\)"):
        started(Noise, hidden=4)
    with pytest.raises(UsageError, match=r"has a Box action space .* Discrete\(2\)"):
        started(lambda: Noise(actions=spaces.Discrete(2)))
    with pytest.raises(UsageError, match=r"does not fit: .* is \(8, 3\) in the file"):
        started(lambda: Noise(BOTH))
    trained(Noise, net_arch=[8], activation_fn=torch.nn.Softsign)
    with pytest.raises(UsageError, match="the activation Softsign"):
        started(Noise)
    DQN("MlpPolicy", "CartPole-v1", buffer_size=8).save("model.zip")
    with pytest.raises(UsageError, match=r"a policy of stable_baselines3\.dqn"):
        started("CartPole-v1")


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda f: PPO("MlpPolicy", "CartPole-v1").save(f), "a Stable-Baselines3 model. Start"),
        (lambda f: torch.save({"w": torch.ones(2)}, f), "a PyTorch checkpoint"),
        (lambda f: f.write_bytes(pickle.dumps({"w": 1})), "a Python pickle"),
        (lambda f: np.savez(f, w=np.ones(2)), "a NumPy archive"),
        (lambda f: save_file({"w": np.ones(2)}, f), "a safetensors file of another kind"),
        (lambda f: f.write_text("version https://git-lfs.github.com/spec/v1"), "a Git LFS pointer"),
        (lambda f: f.write_bytes(b"PK\3\4\0\0"), "a zip archive that is cut short"),
        (lambda f: f.write_text("lr = 0.1\n"), "a text file"),
        (lambda f: f.touch(), "empty"),
    ],
)
def test_another_programs_file_is_named_for_what_it_is(write, kind):
    write(Path("file.npz"))
    with pytest.raises(UsageError, match=f" is {kind}"):
        load_policy("file.npz")
