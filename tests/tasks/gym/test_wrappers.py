from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

from ppo_mpi import Trainer, UsageError, evaluate_policy, train
from ppo_mpi.config.values import read_value
from tests.support.runs import assert_same_run, summary, tiny, tiny_flags

SHORT = "gymnasium.wrappers:TimeLimit(3)"
HALVED = "gymnasium.wrappers:ClipReward(min_reward=0, max_reward=0.5)"


def test_wrappers_take_arguments_from_flags_toml_and_python_alike():
    train.main(tiny_flags(out="flags", wrappers=(SHORT, HALVED)))
    Path("options.toml").write_text(f'wrappers = ["{SHORT}", "{HALVED}"]')
    tiny("toml", config="options.toml").fit(lambda trainer, *_: trainer.stop())
    Trainer(resume="toml").fit()
    tiny("python", wrappers=[partial(gym.wrappers.TimeLimit, max_episode_steps=3), HALVED]).fit()
    assert_same_run("flags", "toml")
    assert summary("flags")["episode_return"] == summary("python")["episode_return"] == 3
    assert evaluate_policy("toml", 2)["returns"] == [3, 3]


def test_commas_and_spaces_part_wrappers_only_outside_their_arguments():
    first, second = """a:B((1, 2), text=") ,'(")""", r"c:D ('\'', [3, 4])"
    assert read_value("wrappers", f"{first}, e:F {second}") == (first, "e:F", second)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("(steps=3)", "these arguments.*steps"),
        ("(open('made', 'w'))", "Python literals"),
        ("(3", "Python literals"),
        ("(3)(4)", "Python literals"),
        ("(**{'max_episode_steps': 3})", "Python literals"),
    ],
)
def test_arguments_that_do_not_fit_or_are_code_are_refused(arguments, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", wrappers=f"gymnasium.wrappers:TimeLimit{arguments}").fit()
    assert not Path("made").exists()
