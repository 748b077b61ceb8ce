"""The default recipe: what it chooses, what it gives way to, and the promises under it."""

import re
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from safetensors.numpy import load_file

import ppo_mpi
from ppo_mpi import Trainer, UsageError, evaluate_policy
from ppo_mpi.base.moments import Moments, unit_free_scale
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.config.plan import plan_for
from ppo_mpi.config.resolve import resolve
from tests.support.games import Nim
from tests.support.runs import (
    assert_same_on_one_rank,
    assert_same_run,
    rows,
    summary,
    then_stop,
    tiny,
)

RELEASED = Path(__file__).parent / "fixtures/format1/run"


def short(out, env="Pendulum-v1", **options):
    return Trainer(env, out=out, **{"total_steps": 1024, "quiet": True} | options)


def options_of(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


class Screen(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, side):
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        pixels = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return pixels, float(action), False, False, {}


def test_a_task_gets_the_same_options_by_its_name_as_from_a_factory():
    short("named").fit()
    short("made", lambda: gym.make("Pendulum-v1")).fit()
    named, made = options_of("named"), options_of("made")
    assert {name for name in named if named[name] != made[name]} <= {"env", "preset", "vector"}
    assert (made["optimizer"], made["backend"]) == ("soap", "fused")


def test_textbook_has_the_defaults_of_the_table():
    config = resolve({"env": "Hopper-v5", "preset": "textbook"}, 1)
    assert set(filter(config.is_set, OPTIONS)) - {"allow_unused"} == {"env", "preset", "shards"}


@pytest.mark.parametrize(
    ("side", "given", "chosen"),
    [
        (10, {}, ("fused", "soap", True)),
        (10, {"encoder": "auto"}, ("fused", "soap", True)),
        (10, {"encoder": "impala"}, ("torch", "adam", False)),
        (32, {"encoder": "small"}, ("fused", "adam", True)),
        (10, {"normalize_obs": False}, ("fused", "soap", True)),
        (32, {}, ("torch", "adam", False)),
    ],
)
def test_a_small_image_gets_the_small_encoder_and_the_kernels(side, given, chosen):
    trainer = short("run", partial(Screen, side), total_steps=64, **given)
    trainer.fit()
    is_small = "trunk.encoder.convolutions.0.weight" in load_file("run/policy.safetensors")
    assert (summary("run")["backend"], trainer.optimizer, is_small) == chosen
    assert ppo_mpi.load_policy("run").predict(Screen(side).reset()[0]) in (0, 1)
    assert short("again", partial(Screen, side), total_steps=64, warm_start="run").fit()[
        "env_steps"
    ]


def test_a_small_image_is_standardised_channel_by_channel():
    def dimmed():
        env, factors = Screen(10), np.float32([1, 0.01, 100])
        space = spaces.Box(0, 25500, (10, 10, 3))
        return wrappers.TransformObservation(env, lambda pixels: pixels * factors, space)

    short("run", dimmed, total_steps=256).fit()
    tensors = load_file("run/policy.safetensors")
    mean, scale = (np.unique(tensors[k].reshape(-1, 3), axis=0) for k in ("obs_mean", "obs_scale"))
    # Of whole numbers drawn evenly from 0 to 255.
    np.testing.assert_allclose(mean, [[127.5, 1.275, 12750]], rtol=0.02)
    np.testing.assert_allclose(1 / scale, [[73.9, 0.739, 7390]], rtol=0.02)


def two_screens(side=32):
    env = Screen(side)
    space = spaces.Dict(far=env.observation_space, near=Screen(8).observation_space)
    return wrappers.TransformObservation(env, lambda x: {"far": x, "near": x[:8, :8]}, space)


def test_a_small_image_beside_a_large_one_keeps_its_own_encoder():
    (trainer := short("run", two_screens, total_steps=64, normalize_obs=False)).fit()
    encoder = trainer.model.trunk.encoder
    assert [layer.scale for layer in encoder.convolutions] == [1 / 255]
    assert encoder.image0[0].in_channels == 3
    assert ppo_mpi.load_policy("run").predict(two_screens().reset()[0]) in (0, 1)


NATURE, IMPALA = (32, 3, 8, 8), (16, 3, 3, 3)


# The near image has 192 values.
@pytest.mark.parametrize(
    ("encoder", "flat_images", "small", "others"),
    [
        ("nature", 192, 1, [NATURE]),
        ("impala", 192, 1, [IMPALA]),
        ("impala", 191, 0, [IMPALA, IMPALA]),
        ("small", 192, 2, []),
    ],
)
def test_a_named_encoder_takes_the_images_that_flat_images_leaves(
    encoder, flat_images, small, others
):
    options = {"encoder": encoder, "flat_images": flat_images, "epochs": 1}
    short("run", partial(two_screens, 36), total_steps=16, **options).fit()
    shapes = {name: own.shape for name, own in load_file("run/policy.safetensors").items()}
    assert [shapes[n] for n in shapes if re.search(r"convolutions.\d.weight", n)] == [
        (16, 27)
    ] * small
    assert [shapes[n] for n in shapes if re.search(r"image\d.0.weight", n)] == others
    assert summary("run")["backend"] == ("torch" if others else "fused")
    assert ppo_mpi.load_policy("run").predict(two_screens(36).reset()[0]) in (0, 1)


@pytest.mark.parametrize(("flat_images", "backend"), [(300, "fused"), (299, "torch")])
def test_a_model_gets_an_image_within_flat_images_as_any_other_box(flat_images, backend):
    import torch  # not at the top, where each of 8 ranks would import it for one test

    def model(observation_space, action_space):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(300, 4))

    options = {"model": model, "flat_images": flat_images, "total_steps": 64}
    trainer = short("run", partial(Screen, 10), **options)
    assert trainer.fit()["backend"] == backend
    seen, pixels = [], Screen(10).reset(seed=0)[0][None]
    trainer.model.trunk.encoder.network.register_forward_pre_hook(lambda _, x: seen.extend(x))
    trainer.model.log_prob(pixels, np.zeros(1, int))
    expected = pixels if flat_images == 300 else pixels.transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(seen[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("env", "given", "curve"),
    [
        ("Hopper-v5", {"total_steps": 2_000_000}, "0:0.99,600000:0.99,1600000:0.997"),
        ("Hopper-v5", {"total_steps": 500_000}, None),
        ("Hopper-v5", {"total_steps": 2_000_000, "gamma": 0.99}, None),
        ("Pendulum-v1", {"total_steps": 2_000_000}, None),
    ],
)
def test_a_bodys_horizon_grows_in_a_long_run_unless_it_is_given(env, given, curve):
    short("run", env, max_grad_steps=1, **given).fit()
    assert options_of("run").get("schedule", {}).get("gamma") == curve


def test_the_growing_horizon_is_followed_resumed_and_can_be_held(monkeypatch):
    monkeypatch.setattr("ppo_mpi.config.recipe._LONG_RUN", 0)
    body = partial(
        short, env="Hopper-v5", total_steps=2560, batch_size=64, rollout_steps=32, epochs=2
    )
    body("whole").fit()
    gammas = [0.99] * 4 + [0.9914, 0.9928, 0.9942, 0.9956, 0.997, 0.997]
    assert [row["gamma"] for row in rows("whole", "metrics")] == pytest.approx(gammas)
    body("parts").fit(then_stop(lambda *_: None, 9))
    Trainer(resume="parts", config="parts/config.toml").fit()
    assert_same_run("whole", "parts")
    (held := body("held")).gamma = 0.99
    held.fit()
    body("resumed").fit(then_stop(lambda *_: None, 1))
    Trainer(resume="resumed", gamma=0.99).fit()
    for run in "held", "resumed":
        assert {row["gamma"] for row in rows(run, "metrics")} == {0.99}
    copy = Trainer(config="whole/config.toml", gamma=0.95, out="copy")
    assert (copy.gamma, copy.schedule) == (0.95, {})


def test_what_follows_from_the_spaces_is_logged_and_gives_way_to_what_is_asked():
    (fitted := short("fitted", "CartPole-v1")).fit()
    short("given", "CartPole-v1", epochs=8).fit()
    early = short("early", "CartPole-v1")
    early.epochs = 8  # the value that it reads as, until the spaces are known
    early.fit()
    assert (fitted.epochs, early.epochs) == (6, 8)
    assert [len(rows(run, "epochs")) for run in ("fitted", "given", "early")] == [6, 8, 8]


@pytest.mark.parametrize(
    "given",
    [
        {"recurrent": "gru"},
        {"normalize_obs": False},
        {"epochs": 1},
        {"algo": "ppg-ewma", "phase_iterations": 2, "aux_epochs": 1},
        {"replay_iterations": 2},
        {"vector": "native", "env": "CartPole-v1"},
        {"distribution": "beta"},
        {"batch_size": 2048, "total_steps": 4096},
        {"env": Nim},
        {"env": Nim, "recurrent": "lstm", "self_play": 0.5},
    ],
    ids=lambda given: " ".join(given),
)
def test_it_gives_way_to_the_users_options_in_silence(given, capsys):
    assert short("run", **given).fit()["status"] == "finished"
    assert not capsys.readouterr().err


def test_a_released_runs_config_still_repeats_that_run_with_nothing_added():
    trainer = Trainer(config=str(RELEASED / "config.toml"))
    assert (trainer.optimizer, trainer.stagger, trainer.novelty) == ("adam", 0, 0)
    assert not trainer.unit_free


def test_a_warm_start_from_plain_ppo_keeps_its_network_and_its_normalisers():
    tiny("plain").fit()
    trainer = short("warm", "CartPole-v1", warm_start="plain", lr=0.0)
    trainer.fit()
    assert (trainer.hidden, trainer.layer_norm, trainer.normalize_obs) == ((16,), False, False)
    scores = [evaluate_policy(run, episodes=3)["mean_return"] for run in ("plain", "warm")]
    assert scores[0] == scores[1]


def test_a_run_with_a_schedule_can_be_repeated_from_its_config():
    short("first", "CartPole-v1", schedule={"ent_coef": "0:0.01,4000:0"}).fit()
    Trainer(config="first/config.toml", out="again").fit()
    assert_same_run("first", "again")


@pytest.mark.parametrize("size", [64, 1024, 4096])
def test_invariant_scaling_keeps_the_minibatches_of_a_rollout(size):
    given = {"batch_scaling": "invariant", "reference_batch_size": 256, "batch_size": size}
    plan = plan_for(resolve(given | {"algo": "ppo-ewma", "epochs": 1}, 1))
    assert plan.num_envs * plan.rollout_steps == 4 * size


def test_the_budget_can_be_lifted_live_and_on_a_resume():
    def lift(trainer, epoch, total_step):
        trainer.total_steps = None

    assert short("live", max_grad_steps=64).fit(lift)["env_steps"] == 2048
    short("resumed").fit()
    Trainer(resume="resumed", total_steps=None, max_grad_steps=64).fit()
    assert rows("resumed", "epochs")[-1]["lr"] == rows("live", "epochs")[-1]["lr"] == 0.002


def test_a_model_that_may_look_its_inputs_up_gets_them_raw():
    import torch

    def model(observation_space, action_space):
        return torch.nn.Linear(spaces.flatdim(observation_space), 4)

    options = {"model": model, "total_steps": 64, "backend": "torch"}
    runs = [short(env, env, **options) for env in ("FrozenLake-v1", "Pendulum-v1")]
    for trainer in runs:
        trainer.fit()
    assert [trainer.normalize_obs for trainer in runs] == [False, True]


def test_hooks_get_a_small_image_as_an_image_and_the_run_keeps_its_kernels():
    def reward(rollout):
        pixels = np.moveaxis(np.asarray(rollout["obs"]), -1, 2)
        np.testing.assert_allclose(rollout["inputs"], pixels / 255, rtol=1e-6)
        return {}

    def loss(batch, outputs):
        assert batch["obs"].shape[1:] == (3, 10, 10)
        assert 0 <= batch["obs"].min() < 0.9 < batch["obs"].max() <= 1
        return {"small": 1e-3 * outputs["value"].square()}

    trainer = short(
        "run", partial(Screen, 10), total_steps=64, extra_reward=reward, extra_loss=loss
    )
    assert trainer.fit()["backend"] == "fused"


def test_a_clone_tells_apart_observations_that_a_blank_normaliser_would_clip():
    observations = np.float32([[15, 0, 40], [25, 0, 40]])
    student = short("student")
    student.stop()
    student.fit()
    assert student.model.log_prob(observations, np.ones((2, 1))).diff().item() != 0
    student.save_policy("clone.safetensors")
    short("run", warm_start="clone.safetensors").fit()
    tensors = load_file("run/policy.safetensors")
    np.testing.assert_allclose(tensors["obs_mean"], [20, 0, 40])
    np.testing.assert_allclose(tensors["obs_scale"], [1 / 5, 1, 1 / 40], rtol=1e-6)


def test_a_feature_that_varies_only_by_rounding_is_not_read():
    moments = Moments(9, np.array([0, 0, 1, 1e6]), np.array([4, 1e-32, 1e-15, 1]))
    assert unit_free_scale(moments).tolist() == [0.5, 0, 0, 1]


def test_a_staggered_reset_that_fails_is_restarted_as_any_other():
    class Spoilt(gym.Wrapper):
        def reset(self, seed=None, options=None):
            obs, info = self.env.reset(seed=seed)
            return obs * (np.nan if seed is None else 1), info

    options = {"num_envs": 2, "rollout_steps": 10, "stagger": 50, "total_steps": 100}
    short("run", lambda: Spoilt(gym.make("Pendulum-v1")), env_restarts=500, **options).fit()
    assert summary("run")["env_restarts"] == 1


def in_units(observations=1.0, rewards=1.0):
    env = gym.make("Pendulum-v1")
    space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    env = wrappers.TransformObservation(env, lambda obs: obs * np.float32(observations), space)
    return wrappers.TransformReward(env, lambda reward: reward * rewards)


def test_rewards_in_other_units_give_the_very_same_losses():
    # A power of two changes no rounding.
    for out, factor in ("plain", 1.0), ("small", 2.0**-40), ("large", 2.0**40):
        short(out, partial(in_units, rewards=factor)).fit()
    assert rows("small", "epochs") == rows("plain", "epochs") == rows("large", "epochs")


def test_the_first_epoch_sees_standardised_observations_in_any_units(capsys):
    seen = []

    def note(batch, outputs):
        seen.append(batch["obs"].numpy())
        return {}

    tiny_units = partial(in_units, observations=1e-9)
    short("run", tiny_units, extra_loss=note, total_steps=512, epochs=1, lr=0.0).fit()
    np.testing.assert_allclose(np.unique(np.concatenate(seen), axis=0).std(axis=0), 1, rtol=1e-4)
    assert rows("run", "epochs")[0]["approx_kl"] < 1e-9
    assert not capsys.readouterr().err


def test_each_environment_is_reset_once_at_its_own_point_and_that_episode_is_not_reported():
    starts, last = [], [np.zeros((4, 3)), np.ones(4, bool)]

    def note(rollout):
        follows = np.isclose(rollout["obs"][:, 0], last[0]).all(axis=1)
        starts.append(~follows & ~last[1])
        last[:] = rollout["next_obs"][:, -1].copy(), rollout["truncated"][:, -1].copy()
        return {}

    options = {"num_envs": 4, "shards": 1, "rollout_steps": 10, "total_steps": 4 * 300}
    tiny("run", env="Pendulum-v1", stagger=100, extra_reward=note, **options).fit()
    # Points 0, 61.8, 23.6 and 85.4, in rollouts of 10 steps. Episodes last 200.
    found = [np.flatnonzero(row).tolist() for row in np.transpose(starts)]
    assert found == [[], [6], [2], [8]]
    assert (summary("run")["episodes"], summary("run")["episode_length"]) == (4, 200)


def test_compiled_and_python_environments_are_staggered_alike():
    options = {"env": "MountainCar-v0", "stagger": 40, "lr": 0.0, "normalize_obs": True}
    for vector in "compiled", "sync":
        tiny(vector, vector=vector, **options).fit()
    compiled, plain = (
        load_file(f"{run}/policy.safetensors")["obs_mean"] for run in ("compiled", "sync")
    )
    np.testing.assert_allclose(compiled, plain, rtol=1e-5)


def test_novelty_adds_a_centred_and_fading_bonus_for_distance_from_the_usual():
    seen = []

    def note(rollout):
        seen.append((np.array(rollout["inputs"]), rollout["reward"].copy()))
        return rollout["reward"], rollout["reward"]

    options = {"env": "MountainCar-v0", "normalize_obs": True, "unit_free": True, "shards": 1}
    tiny("run", novelty=0.5, advantages=note, total_steps=1024, **options).fit()
    for (obs, reward), weight in zip(seen, [0.5, 0.25, 0, 0], strict=False):
        distance = np.sqrt(np.square(obs).mean(axis=-1)).clip(max=5)
        expected = -1 + weight * (distance - distance.mean())
        np.testing.assert_allclose(reward, expected, atol=1e-4)


def test_a_task_that_pays_only_for_survival_gets_no_novelty():
    for out, weight in ("with", 0.5), ("without", 0.0):
        short(out, "CartPole-v1", novelty=weight).fit()
    assert rows("with", "epochs") == rows("without", "epochs")


def test_it_finds_the_goal_that_plain_ppo_never_sees():
    short("run", "MountainCarContinuous-v0", total_steps=30_000, shards=1).fit()
    assert evaluate_policy("run", episodes=5)["mean_return"] > 85


def resize(trainer, epoch, total_step):
    if epoch == 3:
        trainer.batch_size = 100


@pytest.mark.mpi(min_size=2)
def test_it_gives_the_same_bits_on_any_rank_count_through_a_resize(comm, shared_path):
    def train(out, comm):
        short(out, comm=comm, num_envs=11, epochs=2, total_steps=2000).fit(resize)

    assert_same_on_one_rank(comm, shared_path, train)
    assert [row["batch_size"] for row in rows(shared_path / "all", "epochs")][2:4] == [256, 100]


@pytest.mark.parametrize(
    "given", [{}, {"vector": "sync", "recurrent": "gru"}, {"backend": "torch", "shards": 2}]
)
def test_it_resumes_exactly_between_the_staggered_resets(given):
    options = given | {"epochs": 2, "total_steps": 2048, "stagger": 250}
    short("whole", **options).fit(resize)
    short("parts", **options).fit(then_stop(resize, 4))
    Trainer(resume="parts").fit()
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    "given",
    [{"flat_images": 300}, {"config": "first/config.toml"}, {"warm_start": "first"}],
    ids=str,
)
def test_a_named_encoder_that_flat_images_leaves_no_image_is_refused(given):
    short("first", partial(Screen, 10), total_steps=64).fit()
    with pytest.raises(UsageError, match="encoder has no effect without an image of more than"):
        short("run", partial(Screen, 10), total_steps=64, encoder="impala", **given).fit()
