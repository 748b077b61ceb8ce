import shutil
from functools import partial
from pathlib import Path

import pytest

from ppo_mpi import UsageError
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.kernels import edits
from tests.support.jobs import ROOT, command
from tests.support.runs import rows, summary, tiny, tiny_flags


@pytest.mark.parametrize("name", edits.DIGESTS)
def test_the_kernels_were_last_matched_to_the_present_torch_code(name):
    assert edits.digest_of(name) == edits.DIGESTS[name], (
        "Every run takes torch. Change the kernels alike, or give your new option fused=False; "
        "then paste into DIGESTS what this prints: python -m ppo_mpi.kernels.edits"
    )


def test_no_option_that_the_kernels_lack_can_change_in_a_running_job():
    """The backend is chosen at the start, so the kernels would ignore the new value."""
    lacking = {name: option.change for name, option in OPTIONS.items() if not option.fused}
    assert {name for name, change in lacking.items() if change in ("epoch", "iteration")} == set()


def test_an_edit_to_the_torch_loss_takes_effect_in_a_default_run():
    shutil.copytree(ROOT / "ppo_mpi", "ppo_mpi")
    path = Path("ppo_mpi/learn/losses.py")
    path.write_text(
        path.read_text().replace('"loss_value": value,', '"loss_value": 0 * value + 7,')
    )
    result = command("train", *tiny_flags(out="run", quiet=False, total_steps=128, vector="sync"))
    assert "backend torch" in result.stdout
    assert "your edit to learn/losses.py" in result.stdout
    assert rows("run", "epochs")[0]["loss_value"] == 7


def test_a_function_replaced_in_the_process_takes_effect_or_fused_is_refused(monkeypatch):
    monkeypatch.setattr("ppo_mpi.learn.losses.value_error", lambda value, *_: 0 * value + 7)
    tiny("run", total_steps=128).fit()
    assert (summary("run")["backend"], rows("run", "epochs")[0]["loss_value"]) == ("torch", 7)
    with pytest.raises(UsageError, match=r"backend=fused.*learn/losses\.py"):
        tiny("other", backend="fused").fit()


def test_a_replaced_method_or_a_partial_counts_as_an_edit(monkeypatch):
    from ppo_mpi.learn import losses
    from ppo_mpi.nets.distributions import Distribution

    assert edits.edited_file() is None
    monkeypatch.setattr(Distribution, "entropy", lambda self, params: 0 * params.sum(-1))
    assert edits.edited_file() == "nets/distributions.py"
    monkeypatch.setattr(losses, "value_error", partial(losses.value_error))
    assert edits.edited_file() == "learn/losses.py"


def test_a_replaced_constant_or_entry_of_a_table_counts_as_an_edit(monkeypatch):
    from ppo_mpi.nets import layers

    monkeypatch.setitem(layers._ACTIVATIONS, "tanh", layers.nn.Mish)
    assert edits.edited_file() == "nets/layers.py"
    monkeypatch.setattr("ppo_mpi.learn.losses.MAX_LOG_IMPORTANCE", 1.0)
    assert edits.edited_file() == "learn/losses.py"


def test_a_function_that_a_callback_replaces_takes_effect_at_the_next_step(monkeypatch):
    def patch(trainer, epoch, step):
        if step == 1:
            monkeypatch.setattr("ppo_mpi.learn.losses.value_error", lambda value, *_: 0 * value + 7)

    tiny("run", total_steps=128, batch_size=128).fit(patch)
    assert [row["loss_value"] == 7 for row in rows("run", "epochs")] == [False, True]
