from types import SimpleNamespace

import numpy as np
import pytest

from ppo_mpi.config.options import Config
from ppo_mpi.learn.rollout import Report, Tails, Tracks, build_rollouts

# In a drawn track, "." is a step that goes on.
TERMINATED, TRUNCATED, IDLE = "x", "t", " "


def tracks_of(*lines, shards=1, **more):
    """Each step earns 1, and the values count up from 1 through all tracks."""
    marks = np.array([list(line) for line in lines])
    value = np.arange(1, marks.size + 1, dtype=np.float32).reshape(marks.shape)
    steps = {"obs": {"vector": value[..., None]}, "value": value, "reward": 1.0 * (marks != IDLE)}
    steps["action"] = np.zeros((*marks.shape, 1))
    fields = {
        "shards": range(shards),
        "reports": [Report(0, [])] * shards,
        "steps": steps | {"terminated": marks == TERMINATED},
        "truncated": marks == TRUNCATED,
        "valid": marks != IDLE,
        "length": marks.shape[1],
        "under_way": np.zeros(len(marks), bool),
        "discounted": np.zeros(len(marks)),
    }
    return Tracks(**fields | more)


def drawn(rollout, name):
    rows = rollout.steps[name].reshape(rollout.shape)
    return ["".join("#" if marked else "-" for marked in row) for row in rows]


def test_an_episode_is_cut_at_its_end_before_a_step_that_is_not_real_and_where_its_track_ends():
    tracks = tracks_of(".x.t..", ".x .. ", under_way=np.array([True, False]))
    (rollout,) = build_rollouts(tracks, Config())
    assert drawn(rollout, "done") == ["-#-#--", "-#----"]
    assert drawn(rollout, "cut") == ["-#-#-#", "-##-##"]
    assert drawn(rollout, "first") == ["--#-#-", "#--#--"]
    assert rollout.report.samples == 10
    tracks.resets_when_idle = True
    assert drawn(build_rollouts(tracks, Config())[0], "first") == ["--#-#-", "#-##--"]


@pytest.mark.parametrize(("backend", "passes"), [("fused", [3]), ("torch", [2, 1])])
def test_tails_bootstrap_from_their_own_observation_and_torch_values_each_shard_apart(
    backend, passes
):
    sizes = []

    def act(obs, noise, memory, key):
        sizes.append(len(obs["vector"]))
        return SimpleNamespace(value=obs["vector"][:, 0])

    seen = {"vector": np.array([[10.0], [20.0], [30.0]])}
    tails = Tails(
        SimpleNamespace(act=act, is_compiled=backend == "fused"), np.array([0, 4, 8]), seen
    )
    tracks = tracks_of("t. ", ".. ", "...", shards=2, tails=tails)
    even, odd = build_rollouts(tracks, Config(backend=backend))
    assert even.steps["next_value"].tolist() == [10, 3, 0, 8, 9, 30]
    assert odd.steps["next_value"].tolist() == [5, 20, 0]
    assert odd.next_obs()["vector"][:2, 0].tolist() == [5, 20]
    assert sizes == passes


def test_a_shard_with_only_real_steps_has_no_valid_field_whatever_its_neighbour_has():
    whole, padded = build_rollouts(tracks_of("..", ". ", shards=2), Config())
    assert "valid" not in whole.steps
    assert padded.steps["valid"].tolist() == [True, False]


def test_the_running_return_goes_on_from_the_last_real_step_and_holds_the_extra_terms():
    tracks = tracks_of(".. ", ".x.", under_way=np.ones(2, bool), discounted=np.array([8.0, 4.0]))
    plan = Config(gamma=0.5, normalize_reward=True, clip_reward=0.5)
    (rollout,) = build_rollouts(tracks, plan, lambda own, shard: {"bonus": own.steps["reward"] / 2})
    assert tracks.discounted.tolist() == [3.5, 1]
    assert rollout.report.returns.mean == pytest.approx(np.mean([5, 3.5, 3, 2.5, 1]))
    assert rollout.report.reward_terms == {"bonus": 2.5}


def test_a_further_field_of_the_tracks_is_dealt_to_the_shards_with_its_steps():
    tracks = tracks_of("..", "..", "..", shards=2)
    tracks.steps["info"] = {"cost": np.arange(6).reshape(3, 2)}
    costs = [rollout.steps["info"]["cost"].tolist() for rollout in build_rollouts(tracks, Config())]
    assert costs == [[0, 1, 4, 5], [2, 3]]
