import re

import pytest

from ppo_mpi import Trainer, UsageError, train
from ppo_mpi.config import values
from ppo_mpi.config.flags import run_command
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.config.values import flag_of

HINTS = {
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "n_timesteps": "total_steps",
    "clip_range": "clip",
    "learning_rate": "lr",
    "net_arch": "hidden",
    "num_minibatches": "batch_size",
    "epoks": "epochs",
}


@pytest.mark.parametrize(("theirs", "ours"), HINTS.items())
def test_another_trainers_name_gets_ours_as_a_keyword_and_as_a_flag(theirs, ours, capsys):
    with pytest.raises(UsageError, match=f" {ours}[?:]"):
        Trainer(**{theirs: 1})
    assert run_command(train.main, [f"--{theirs}", "1"]) == 2
    assert re.search(f" {flag_of(ours)}[?:]", capsys.readouterr().err)


def test_every_synonym_leads_from_no_option_to_an_option():
    assert set(values._OURS.values()) <= OPTIONS.keys()
    assert not values._OURS.keys() & OPTIONS.keys()
