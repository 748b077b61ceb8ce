import os
import sys
from ctypes.util import find_library
from importlib.util import find_spec
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.config.options import Config
from ppo_mpi.config.resolve import find_preset
from ppo_mpi.tasks.gym.adapters import PoolFactory, pool_id
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from tests.support.runs import assert_same_run, rows, tiny

needs_envpool = pytest.mark.skipif(
    not find_spec("envpool"), reason="needs the envpool extra, which is 740 MB"
)


def test_ale_ids_keep_their_sticky_actions_in_envpool():
    ids = "ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v5"
    names, settings = zip(*map(pool_id, ids), strict=True)
    assert set(names) == {"Pong-v5"}
    assert [s.get("repeat_action_probability") for s in settings] == [0.25, 0, None]


def test_envpools_ids_find_their_presets():
    ids = "CoinrunEasy-v0", "MazeMemory-v0", "Pong-v5", "Hopper-v5"
    assert [find_preset("auto", id)[0] for id in ids] == ["procgen", "procgen", "atari", "mujoco"]


def test_a_missing_qt_library_is_named_with_its_remedy(monkeypatch):
    def make_gymnasium(env_id, **kwargs):
        raise ImportError("EnvPool Procgen requires the system Qt 5 runtime on Linux.")

    library = SimpleNamespace(list_all_envs=lambda: ["MazeEasy-v0"], make_gymnasium=make_gymnasium)
    monkeypatch.setitem(sys.modules, "envpool", library)
    with pytest.raises(UsageError, match="apt install libqt5core5a libqt5gui5"):
        Trainer("MazeEasy-v0", out="run").fit()


@needs_envpool
def test_coinrun_trains_from_its_id_alone():
    if not all(map(find_library, ("Qt5Core", "Qt5Gui"))):
        pytest.skip("Procgen needs Qt 5, which the extra does not bring")
    result = Trainer("CoinrunEasy-v0", out="run", quiet=True, total_steps=64).fit()
    assert (result["vector"], result["env_steps"], result["grad_steps"]) == ("envpool", 64, 3)
    assert load_policy("run").predict(np.zeros((3, 64, 64), np.uint8)) in range(15)


@needs_envpool
def test_reset_rows_of_a_pool_are_not_counted_and_a_run_repeats():
    options = {"vector": "envpool", "env_kwargs": {"max_episode_steps": 3}, "shards": 2}
    for out in "first", "second":
        tiny(out, **options).fit()
    assert_same_run("first", "second")
    row = rows("first", "metrics")[0]
    assert (row["env_steps"], row["episodes"], row["episode_return"]) == (96, 32, 3)


@needs_envpool
def test_an_environment_of_a_pool_has_the_seed_of_its_global_index():
    source = EnvSource(Config(vector="envpool"))
    pair, alone = (source.group(ids, Seeds(0)).obs["vector"].tolist() for ids in ([2, 5], [5]))
    assert pair[0] != pair[1] == alone[0]


@needs_envpool
def test_a_pooled_atari_game_has_raw_rewards_and_ends_only_with_its_last_life():
    options = {"atari_preprocessing": True, "frame_stack": 4, "episodic_life": True}
    config = Config("ALE/SpaceInvaders-v5", vector="envpool", **options)
    envs, rng = EnvSource(config).group([0], Seeds(0)), np.random.default_rng(0)
    rewards, over = [], []
    while True not in over:
        reward, endings, *_ = envs.step(rng.integers(6, size=(1, 1)).astype(np.float32))
        rewards.append(reward[0])
        over += [ending.game_over for ending in endings]
    assert over == [False, False, True]
    assert max(rewards) >= 5
    assert envs.obs["image0"].shape == (1, 84, 84, 4)


@needs_envpool
def test_a_pool_steps_on_one_thread():
    recipe = PoolFactory(Config(vector="envpool"))
    before = set(os.listdir("/proc/self/task"))
    pool = recipe.make(range(8))
    # The second thread only allocates buffers.
    assert len(set(os.listdir("/proc/self/task")) - before) == 2
    assert pool.config["num_threads"] == 1
    pool.close()


@needs_envpool
def test_a_wrapper_gets_the_whole_pool():
    def doubled(pool):
        return gym.wrappers.vector.TransformReward(pool, lambda reward: 2 * reward)

    result = tiny("run", vector="envpool", wrappers=[doubled]).fit()
    assert result["episode_return"] == pytest.approx(2 * result["episode_length"])


@needs_envpool
def test_a_pool_resumes_with_a_warning(capsys):
    tiny("run", vector="envpool").fit(lambda trainer, *_: trainer.stop())
    assert Trainer(resume="run").fit()["status"] == "finished"
    assert capsys.readouterr().err.count("EnvPool cannot save its state") == 1


@needs_envpool
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": "CoinRunEasy-v0"}, "Did you mean CoinrunEasy-v0"),
        ({"env_kwargs": {"speed": 2}}, "speed.*`env_kwargs`"),
        ({"env_kwargs": {"reward_clip": True}}, "clip_reward"),
        ({"frame_stack": 2}, "Atari games only"),
        ({"wrappers": [gym.wrappers.RecordEpisodeStatistics]}, "VectorWrapper"),
    ],
)
def test_what_a_pool_cannot_do_is_refused_by_name(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", vector="envpool", **options).fit()
