import pytest

from ppo_mpi import Trainer
from ppo_mpi.config import values
from ppo_mpi.config.flags import parse_flags
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.config.values import flag_of
from ppo_mpi.errors import UsageError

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
def test_another_trainers_name_gets_ours_as_a_keyword_and_as_a_flag(theirs, ours):
    with pytest.raises(UsageError, match=f" {ours}[?:]"):
        Trainer(**{theirs: 1})
    with pytest.raises(UsageError, match=f" {flag_of(ours)}[?:]"):
        parse_flags([f"--{theirs}", "1"])


def test_every_synonym_leads_from_no_option_to_an_option():
    assert set(values._OURS.values()) <= OPTIONS.keys()
    assert not values._OURS.keys() & OPTIONS.keys()
