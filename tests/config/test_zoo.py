from pathlib import Path

import pytest
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError
from ppo_mpi.config.files import read_given
from tests.support.runs import heard, rows

FILE = """
default:
  policy: MlpPolicy
  n_timesteps: !!float 3e3

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        terminal_on_life_loss: False
  frame_stack: 3
  policy: CnnPolicy

CartPole-v1: &small
  policy: 'MlpPolicy'
  n_envs: 2
  n_steps: 16
  n_epochs: 1
  n_timesteps: 1.28e2
  learning_rate: lin_4e-3
  clip_range: lin_0.4
  clip_range_vf: lin_0.01

Pendulum-v1:
  <<: *small
  learning_rate: 1e-3
  clip_range: 0.3
  clip_range_vf: null
  target_kl: 0.02
  normalize: "{'norm_obs': True, 'norm_reward': False, 'clip_obs': 5}"
  policy_kwargs: "dict(activation_fn=th.nn.ReLU, ortho_init=False, log_std_init=-1,
                       net_arch=dict(pi=[8] * 2, vf=[16]))"
"""


def read(text, name="zoo.yml", **flags):
    Path(name).write_text(text)
    warnings = []
    with heard(warnings.append):
        options = read_given({"config": name} | flags)
    del options["config"]
    options.pop("allow_unused", None)
    return options, " ".join(warnings)


@pytest.mark.parametrize("key", ["share_features_extractor=False", "normalize_images=True"])
def test_a_key_that_changes_nothing_is_not_refused(key):
    entry = "CartPole-v1:\n  policy: MlpPolicy\n"
    assert read(f"{entry}  policy_kwargs: dict({key})") == read(entry)


def test_an_entry_is_translated():
    options, _ = read(FILE, env="Pendulum-v1")
    assert options == {
        "env": "Pendulum-v1",
        "preset": "textbook",
        "num_envs": 2,
        "rollout_steps": 16,
        "batch_size": 32,
        "epochs": 1,
        "total_steps": 128,
        "lr": 1e-3,
        "clip": 0.3,
        "value_clip": None,
        "target_kl": 0.03,
        "normalize_obs": True,
        "normalize_reward": False,
        "activation": "relu",
        "log_std": -1,
        "hidden": (8, 8),
        "value_hidden": (16,),
        "orthogonal_init": False,
        "clip_obs": 5,
    }


@pytest.mark.parametrize("name", ["CartPole-v1", "default"])
def test_an_entry_is_read_though_all_its_keys_are_ours_too(name):
    text = f"{name}:\n  gamma: 0.98\n  gae_lambda: 0.8\n  ent_coef: 0.01\n  batch_size: 32"
    options = read(text, env="CartPole-v1")[0]
    expected = {"gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.01, "batch_size": 32}
    assert options.items() >= (expected | {"rollout_steps": 2048, "preset": "textbook"}).items()


def test_the_optimiser_applies_with_its_arguments():
    Path("zoo.yml").write_text(
        """
        CartPole-v1:
          n_steps: 16
          n_timesteps: 16
          n_epochs: 1
          learning_rate: 0.01
          policy_kwargs: "dict(optimizer_class=th.optim.RMSprop,
                               optimizer_kwargs=dict(alpha=0.75, eps=1e-12))"
        """
    )
    Trainer(config="zoo.yml", out="a", quiet=True).fit()
    # From 0, RMSprop's first step is lr / √(1 − alpha), whatever the gradient.
    assert abs(load_file("a/policy.safetensors")["value_head.bias"]) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("optimizer_class=torch.optim.AdamW", {"optimizer": "torch.optim:AdamW"}),
        ("optimizer_class=th.optim.Adam, optimizer_kwargs=dict(eps=1e-6)", {"adam_epsilon": 1e-6}),
        (
            "optimizer_kwargs=dict(betas=(0.5, 0.9))",
            {"optimizer": "torch.optim:Adam(betas=(0.5, 0.9))"},
        ),
    ],
)
def test_adam_stays_built_in_only_where_that_is_the_same(typed, expected):
    assert read(f"A-v0:\n  policy_kwargs: dict({typed})")[0].items() >= expected.items()


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_without_ortho_init_layers_are_drawn_as_torchs_are(backend):
    Path("zoo.yml").write_text("CartPole-v1: {policy_kwargs: 'dict(ortho_init=False)'}")
    Trainer(config="zoo.yml", out="a", quiet=True, lr=0, total_steps=8, backend=backend).fit()
    tensors = load_file("a/policy.safetensors")
    for name in "policy_head.weight", "trunk.encoder.vector.2.bias":  # each has 64 inputs
        assert 0.1 < abs(tensors[name]).max() <= 1 / 8


def test_what_has_no_counterpart_is_refused_unless_it_is_allowed():
    text = "A-v0: {use_sde: true, sde_sample_freq: 4, policy_kwargs: {log_std_init: -3}}"
    with pytest.raises(UsageError, match=r"no counterpart of use_sde=True.*use_sde in `allow_unu"):
        read(text)
    assert "log_std" not in read(text, allow_unused=("use_sde",))[0]


def test_the_command_that_started_a_run_resumes_it_though_more_of_its_entry_is_read_now():
    entry = "n_steps: 8, n_epochs: 1, n_timesteps: 8"
    Path("zoo.yml").write_text(f"CartPole-v1: {{{entry}, clip_range_vf: 0.1}}")
    Trainer(config="zoo.yml", resume="a", quiet=True).fit()
    later = "use_sde: true, clip_range_vf: lin_0.1, policy_kwargs: {ortho_init: false}"
    Path("zoo.yml").write_text(f"CartPole-v1: {{{entry}, {later}}}")
    Trainer(config="zoo.yml", resume="a", quiet=True, total_steps=16).fit()
    assert [row.get("value_clip", 0.1) for row in rows("a", "metrics")] == [0.1] * 2


def test_an_entry_opens_though_a_key_of_it_has_no_effect_in_this_environment():
    Path("zoo.yml").write_text("default: {policy_kwargs: {log_std_init: -2}, n_timesteps: 8}")
    assert Trainer("CartPole-v1", config="zoo.yml", quiet=True).fit()["status"] == "finished"


def test_linear_values_decay_over_the_steps_that_the_flags_ask_for():
    Path("zoo.yml").write_text(FILE)
    flags = {"total_steps": 64, "schedule": "ent_coef=0:0.5,64:0", "quiet": True}
    Trainer("CartPole-v1", config="zoo.yml", out="a", **flags).fit()
    names = "lr", "clip", "value_clip", "ent_coef"
    logged = [tuple(row[name] for name in names) for row in rows("a", "metrics")]
    assert logged == [(4e-3, 0.4, 0.01, 0.5), (2e-3, 0.2, 0.005, 0.25)]


def test_an_environment_with_no_entry_of_its_own_gets_the_nearest_and_is_told():
    options, warnings = read(FILE, env="Acrobot-v1")
    sizes = [options[name] for name in ("num_envs", "rollout_steps", "batch_size", "epochs")]
    assert (sizes, options["total_steps"]) == ([1, 2048, 64, 10], 3000)
    assert "that for default is used" in warnings
    assert "that for Pendulum-v1 is used" in read(FILE, env="module:Pendulum-v0")[1]
    options, warnings = read(FILE, env="ALE/Pong-v5")
    expected = {"atari_preprocessing": True, "episodic_life": False, "clip_reward": 1}
    assert options.items() >= (expected | {"frame_stack": 3, "encoder": "nature"}).items()
    assert "FIRE" in warnings


def test_a_file_with_one_entry_names_the_environment_and_wrappers_keep_their_arguments():
    text = """
    MountainCar-v0:
      env_wrapper:
        - gymnasium.wrappers.TimeLimit: {max_episode_steps: 5}
      n_steps: 20
      n_timesteps: 20
    """
    options = read(text)[0]
    assert options["env"] == "MountainCar-v0"
    assert options["wrappers"] == ("gymnasium.wrappers:TimeLimit(max_episode_steps=5)",)


def test_the_config_that_the_zoo_saves_with_an_agent_is_read():
    text = "!!python/object/apply:collections.OrderedDict\n- - - n_envs\n    - 3\n"
    assert read(text, env="A-v0")[0]["num_envs"] == 3


def test_yaml_may_hold_our_own_options():
    text = "Sizes:\n  batch_size: 064\nlr: 1e-3\nbatch_schedule: 500:32\nenv_kwargs: {g: 9}"
    expected = {"batch_size": 64, "lr": 1e-3, "batch_schedule": "500:32", "env_kwargs": {"g": 9}}
    assert read(text, "own.YAML") == (expected, "")


def test_an_environment_gets_numbers_and_switches_from_yaml_and_a_date_stays_text():
    text = "env_kwargs: {dt: 1e-3, slippery: no, land: 'no', day: 2024-01-02}"
    expected = {"dt": 0.001, "slippery": False, "land": "no", "day": "2024-01-02"}
    assert read(text)[0]["env_kwargs"] == expected
    text = "env_kwargs:\n  size: (3, 4)\n  render_mode: None\n  limit: 10_000\n  rate: .5"
    expected = {"size": (3, 4), "render_mode": None, "limit": 10_000, "rate": 0.5}
    assert read(text)[0]["env_kwargs"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_name_or_path: some/model\nlearning_rate: 1.0e-6", "is a recipe for TRL"),
        ("learning_rate: 1.0e-6\nbeta: 0.04\nnum_generations: 8", "is a recipe for TRL"),
        ("behaviors:\n  Walker:\n    trainer_type: ppo", "is a config of ML-Agents"),
        ("env_id: CartPole-v1\nlearning_rate: 0.1", "Unknown option 'env_id'. Did you mean env"),
        ("num_envs: 4\nlearning_rate: 0.1", "Unknown option 'learning_rate'. Did you mean lr"),
        ("training:\n  lr: 0.1", "Unknown option 'training'"),
    ],
)
def test_another_kind_of_file_is_not_taken_for_the_zoos(text, message):
    with pytest.raises(UsageError, match=message):
        read(text, env="CartPole-v1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            """policy_kwargs: "dict(net_arch=__import__('os').mkdir('ran'))" """,
            "no code in it is run",
        ),
        ("""normalize: "open('ran', 'w')" """, "no code in it is run"),
        ("gamma: !!python/object/apply:os.mkdir [ran]", "not plain YAML"),
        ("policy_kwargs: dict(activation_fn=nn.Softsign)", "Softsign has no counterpart"),
        ("policy_kwargs: dict(features_extractor_class=Mine)", "features_extractor_class"),
        ("policy_kwargs: dict(net_arch=[4, dict(pi=[4], vf=[4])])", "Give widths with hidden"),
        ("policy: mine.Policy", "`model`"),
        ("vec_env_wrapper: mine.Wrapper", "no counterpart of vec_env_wrapper"),
        ("n_timesteps:", "n_timesteps has no value"),
        ("gamma:\u00a00.9", "non-breaking space"),
        ("n_step: 8", "Did you mean n_steps"),
        ("learning_rate: cos_0.1", "not a finite number"),
        ("n_envs: 3", "n_envs is given twice. Line 3"),
        ("<<: {gamma: 0.9}\n  n_envs: 3", "n_envs is given twice. Line 4"),
        ("\tgamma: 0.9", "Line 3 .* indent with plain spaces"),
        ("gamma: 0.9\nB-v0: {n_envs: 1}", "Pick one with `env`"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(line, message):
    with pytest.raises(UsageError, match=message):
        read(f"A-v0:\n  n_envs: 2\n  {line}")
    assert not Path("ran").exists()
