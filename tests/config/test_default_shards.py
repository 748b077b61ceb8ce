"""With no word about shards, the options alone define the result."""

import pytest

from ppo_mpi import Trainer
from tests.support.jobs import command
from tests.support.runs import assert_same_run, summary, tiny


def test_the_plain_command_gives_the_same_run_on_8_ranks_and_on_one():
    command("train", "--total-steps", "3072", "--out", "eight", ranks=8)
    Trainer(total_steps=3072, out="one").fit()
    assert (summary("eight")["ranks"], summary("one")["ranks"]) == (8, 1)
    assert_same_run("eight", "one")


@pytest.mark.parametrize(
    ("options", "shards"),
    [({"num_envs": 64}, 8), ({"num_envs": 3}, 3), ({"schedule": {"num_envs": "0:16,256:4"}}, 4)],
)
def test_they_are_8_where_the_environments_allow(options, shards):
    assert tiny("run", **options).fit()["shards"] == shards


def test_more_ranks_take_more_shards_and_say_that_this_changes_the_result(capsys):
    assert tiny("run", num_envs=16, ranks=8).shards == 8
    assert capsys.readouterr().err == ""
    assert tiny("run", num_envs=16, ranks=12).shards == 12
    assert "changes the result" in capsys.readouterr().err
