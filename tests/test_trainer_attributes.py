import pytest

from ppo_mpi import UsageError
from tests.support.runs import tiny


def test_a_mistyped_live_option_is_refused_and_other_attributes_are_kept():
    trainer = tiny("run")
    with pytest.raises(UsageError, match="Did you mean batch_size"):
        trainer.batchsize = 64
    trainer.notes = "mine"
    assert (trainer.notes, trainer.batch_size) == ("mine", 32)
