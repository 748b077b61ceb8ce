import json
import math
import random
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

from ppo_mpi import UsageError, evaluate, evaluate_policy
from ppo_mpi.tasks.policy_file import StoredPolicy
from ppo_mpi.tools.interval import mean_interval, student_quantile
from tests.support import shipping
from tests.support.jobs import command, python
from tests.support.runs import rows, tiny
from tests.support.shipping import Countdown, Impure, Threshold, rewritten, trained


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("evaluate") / "a run é", env=Countdown)


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.706), (2, 4.303), (9, 2.262), (30, 2.042), (10**6, 1.960)]
)
def test_student_quantiles_are_those_of_the_tables(freedom, tabled):
    assert student_quantile(freedom) == pytest.approx(tabled, abs=6e-4)


def test_the_interval_of_1_2_3_is_2_plus_or_minus_t_over_root_3():
    radius = 4.302653 / math.sqrt(3)
    assert mean_interval([1, 2, 3]) == pytest.approx((2 - radius, 2 + radius), abs=1e-5)
    assert mean_interval([7]) is None


def test_short_episodes_are_no_likelier_to_be_counted(run):
    found = evaluate_policy(run, 200)
    assert found["episodes"] == len(found["returns"]) == 200
    assert found["returns"] == found["lengths"]
    assert found["interval"][0] < (2 + 30) / 2 < found["interval"][1]
    assert found["mean_return"] == found["mean_length"] == sum(found["lengths"]) / 200


def test_more_episodes_extend_the_same_list_and_another_seed_gives_others(run):
    first = evaluate_policy(run, 12)["returns"]
    assert evaluate_policy(run, 16)["returns"][:12] == first
    assert evaluate_policy(run, 12, seed=1)["returns"] != first


def test_its_seeds_are_neither_those_of_training_nor_of_periodic_evaluation():
    shipping.SEEDS_SEEN.clear()
    trained("a", env=Countdown, eval_every=16, eval_episodes=5)
    before = set(shipping.SEEDS_SEEN) - {None}
    shipping.SEEDS_SEEN.clear()
    evaluate_policy("a", 9)
    fresh = set(shipping.SEEDS_SEEN) - {None}
    assert (len(before), len(fresh), before & fresh) == (2 + 5, 9, set())


@pytest.mark.parametrize("networks", ["dual", "shared"], ids=["fused", "torch"])
def test_the_stored_normaliser_is_used_and_stays_frozen(networks):
    def by_hand(tensors):
        tensors = {name: np.zeros_like(array) for name, array in tensors.items()}
        tensors["obs_mean"][:], tensors["obs_scale"][:] = [100, 0], [0.05, 0]
        tensors["trunk.encoder.vector.0.weight"][0, 0] = tensors["policy_head.weight"][1, 0] = 1
        return tensors

    run = rewritten(trained("a", env=Threshold, normalize_obs=True, networks=networks), by_hand)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    found = evaluate_policy(run, 8)
    assert found["returns"] == found["lengths"]
    sampled = evaluate_policy(run, 8, stochastic=True)
    assert sampled["lengths"] == found["lengths"]
    assert 0.5 < sampled["mean_return"] / sampled["mean_length"] < 0.8
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_lost_life_does_not_end_a_scored_episode():
    trained("a", env=shipping.Lives, env_kwargs={"lengths": [9]}, episodic_life=True)
    assert evaluate_policy("a", 2)["lengths"] == [9, 9]


def test_episodes_that_are_cut_off_are_reported(run, capsys):
    flags = ["--episodes", "3", "--max-steps", "5", "--env-kwargs", '{"lengths": [50]}']
    assert evaluate.main([str(run), *flags]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "return  mean 5 (95% interval 5 to 5), min 5, max 5",
        "length  mean 5, min 5, max 5",
        "3 did not end in 5 steps (--max-steps).",
    ]


def test_one_episode_has_a_null_interval(run, capsys):
    evaluate.main([str(run), "--episodes", "1", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["episodes"], found["interval"], found["std_return"]) == (1, None, None)


def test_an_environment_with_no_name_is_passed_again():
    trained("a", env=lambda: Countdown(lengths=[4]))
    with pytest.raises(UsageError, match="env='module:factory'"):
        evaluate_policy("a")
    assert evaluate_policy("a", 2, env=lambda: Countdown(lengths=[6]))["lengths"] == [6, 6]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"episodes": 0}, "episodes=0"),
        ({"episodes": 2.5}, "whole number"),
        ({"episodes": 10**9}, "1,000,000"),
        ({"seed": -1}, "seed=-1"),
        ({"max_steps": 0}, "max_steps=0"),
        ({"env": "CartPole-v1"}, "trained on the observation space"),
        ({"video": "clip.avi"}, r"\.mp4 or \.gif"),
        ({"video": "/dev/null/clip.mp4"}, "Cannot write"),
    ],
)
def test_bad_input_is_refused_by_name(run, given, message):
    with pytest.raises(UsageError, match=message):
        evaluate_policy(run, **given)


def test_an_mp4_holds_every_step_of_the_first_episode(run, tmp_path):
    path = tmp_path / "new folder" / "-y a:b %d.mp4"
    evaluate_policy(run, 1, video=path, env_kwargs={"lengths": [30]})
    facts, *frames = imageio_ffmpeg.read_frames(str(path))
    assert (facts["size"], facts["fps"]) == ((34, 22), 10)
    brightness = [np.frombuffer(frame, np.uint8).reshape(22, 34, 3)[8, 8, 0] for frame in frames]
    assert brightness == pytest.approx(8 * np.arange(30), abs=4)
    assert list(path.parent.iterdir()) == [path]


def test_cartpole_is_recorded_as_a_gif_with_no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    tiny("a", total_steps=128).fit()  # on the native vector CartPole
    evaluate_policy("a", 1, max_steps=6, video="pole.GIF")
    with Image.open("pole.GIF") as gif:
        frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    assert [frame.shape for frame in frames] == [(400, 600, 3)] * 3  # 50 a second become 25
    assert (frames[0] != frames[-1]).any()


def test_an_environment_with_no_picture_is_refused_and_the_old_video_stays(tmp_path):
    trained("a", env=shipping.blind)
    (tmp_path / "clip.mp4").write_text("older")
    with pytest.raises(UsageError, match='render_mode="rgb_array"'):
        evaluate_policy("a", video="clip.mp4")
    assert (tmp_path / "clip.mp4").read_text() == "older"


def test_the_command_prints_only_json_and_needs_no_torch_or_mpi(run):
    script = (
        "import sys; sys.modules.update(torch=None, mpi4py=None); from ppo_mpi import evaluate; "
        "evaluate.main(sys.argv[1:])"
    )
    result = python("-c", script, run, "--json", "--env-kwargs", '{"chatty": true}')
    assert "Welcome" in result.stderr
    assert json.loads(result.stdout) == evaluate_policy(run), result.stderr


def test_a_failing_environment_ends_a_job_of_two_ranks_with_one_traceback(run):
    result = command("evaluate", run, "--env", "tests.support.shipping:Raising", ranks=2, status=1)
    assert result.stderr.count("RuntimeError: the simulator broke") == 1


@pytest.mark.mpi(min_size=3, max_size=3)
def test_any_rank_count_gives_the_same_episodes(comm, shared_path):
    from mpi4py import MPI

    run = shared_path / "a"
    tiny(run, env=Impure, total_steps=128, comm=comm).fit()
    for episodes in 2, 7:  # fewer than the ranks, and unevenly more
        alone = evaluate_policy(run, episodes, stochastic=True, comm=MPI.COMM_SELF)
        assert evaluate_policy(run, episodes, stochastic=True, comm=comm) == alone
        assert len(set(alone["returns"])) == episodes


@pytest.mark.parametrize(
    "options",
    [{"normalize_obs": True}, {"env": Impure}, {"env": Countdown, "recurrent": "gru"}],
    ids=["native CartPole", "global generators", "recurrent"],
)
def test_periodic_evaluation_changes_no_bit_of_the_run(options, tmp_path):
    for name, more in ("plain", {}), ("watched", {"eval_every": 128, "eval_episodes": 2}):
        np.random.seed(0)
        random.seed(0)
        tiny(name, total_steps=384, **options, **more).fit()
    assert all(row["eval_return"] for row in rows("watched", "metrics"))
    assert rows("plain", "epochs") == rows("watched", "epochs")
    policies = [(tmp_path / n / "policy.safetensors").read_bytes() for n in ("plain", "watched")]
    assert policies[0] == policies[1]


def test_the_best_policy_is_that_of_the_best_evaluation_across_a_resume(capsys, monkeypatch):
    options = {"eval_every": 256, "eval_episodes": 3, "lr": 0.01, "env": Threshold}
    options["normalize_obs"] = True
    tiny("a", total_steps=1536, **options).fit()
    with monkeypatch.context() as unpaid:  # so that the best policy lies before the resume
        unpaid.setattr(Threshold, "step", Countdown.step)
        unpaid.setattr(Threshold, "pay", lambda env, action: 0.0)
        tiny("a", resume="a", total_steps=2048, **options).fit()
    metrics = rows("a", "metrics")
    assert [row["eval_return"] is not None for row in metrics] == [False, True] * 8
    top = max(metrics[1::2], key=lambda row: row["eval_return"])
    assert top["env_steps"] <= 1536
    tiny("until then", total_steps=top["env_steps"], **options).fit()
    best = StoredPolicy.read(Path("a"), best=True)
    np.testing.assert_equal(best.tensors, StoredPolicy.read(Path("until then")).tensors)
    evaluate.main(["a", "--best", "--json", "--episodes", "2"])
    assert json.loads(capsys.readouterr().out) == evaluate_policy("until then", 2)
