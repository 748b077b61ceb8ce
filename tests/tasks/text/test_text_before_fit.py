from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi import UsageError
from tests.support.text import assert_same_text_run, text_trainer


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_looking_at_a_language_model_changes_no_bit(lm, options):
    text_trainer(lm, "plain", **options).fit()
    trainer = text_trainer(lm, "seen", **options)
    assert trainer.model.lm
    trainer.fit()
    assert_same_text_run("plain", "seen")


def test_a_text_run_trains_from_an_edit_and_its_model_is_moved_aside_with_it(lm):
    trainer = text_trainer(lm, lr=0, total_steps=12)
    trainer.model.lm.transformer.ln_f.bias.data.fill_(0.5)
    trainer.fit()
    with pytest.raises(UsageError, match="lm reads 'run/model'"):
        text_trainer("run/model", overwrite=True)
    text_trainer(lm, lr=0, total_steps=12, overwrite=True).fit()
    for run, value in ("run/.overwritten/1", 0.5), ("run", 0):
        bias = load_file(Path(run, "model/model.safetensors"))["transformer.ln_f.bias"]
        np.testing.assert_equal(bias, np.full(16, value))
