"""Stand-ins for the habits of Shimmy, MiniGrid and highway-env, and for a changed Gymnasium."""

import numpy as np
import pytest
from gymnasium.envs.classic_control import cartpole

from ppo_mpi import Trainer, UsageError, evaluate_policy, load_policy
from tests.support.misread import Grid, LegacyRandom, Traffic
from tests.support.runs import assert_same_run, tiny


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"env": LegacyRandom}, 23),
        ({"env": Traffic}, 23),
        ({"env": Grid, "obs_keys": "image direction"}, 5),
        ({"env": Grid, "obs_keys": "direction", "frame_stack": 2}, 5),
    ],
    ids=["legacy generator", "traffic", "grid", "stacked grid"],
)
def test_it_trains_resumes_exactly_and_evaluates(options, length, capsys):
    tiny("straight", check_env="always", **options).fit()
    tiny("run", **options).fit(lambda trainer, epoch, _: epoch == 4 and trainer.stop())
    Trainer(resume="run").fit()
    assert_same_run("run", "straight")
    assert evaluate_policy("run", 2)["lengths"] == [length] * 2
    assert "warning" not in capsys.readouterr().err


def test_predict_reads_the_chosen_keys_of_a_whole_observation():
    tiny("run", env=Grid, obs_keys="direction", total_steps=128).fit()
    policy, obs = load_policy("run"), Grid().reset(seed=0)[0]
    assert list(policy.observation_space) == ["direction"]
    assert policy.predict(obs) == policy.predict({"direction": 0})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": Grid}, "leave 'mission' out.*`obs_keys`"),
        ({"env": Grid, "obs_keys": "picture"}, "no 'picture', only.*'image'"),
        ({"obs_keys": "image"}, "keys of a Dict"),
    ],
)
def test_keys_that_cannot_be_read_are_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **options).fit()


class Renamed(cartpole.CartPoleVectorEnv):
    """Its `steps` are hidden but while it resets or steps."""

    def reset(self, **settings):
        result = super().reset(**settings)
        self._steps = vars(self).pop("steps")
        return result

    def step(self, action):
        self.steps = self._steps
        result = super().step(action)
        self._steps = vars(self).pop("steps")
        return result


def test_cartpole_trains_without_the_attributes_that_its_fast_form_relies_on(monkeypatch):
    tiny("usual", vector="native").fit()
    monkeypatch.setattr(cartpole, "CartPoleVectorEnv", Renamed)
    result = Trainer(resume="usual", total_steps=1024).fit()
    assert (result["vector"], result["status"]) == ("native", "finished")
    assert np.isclose(result["episode_return"], result["episode_length"])
