import shutil
from functools import partial
from pathlib import Path

import pytest

from ppo_mpi import UsageError
from ppo_mpi.config.options import OPTIONS
from ppo_mpi.tasks import backends
from tests.support.jobs import ROOT, command
from tests.support.runs import rows, summary, tiny, tiny_flags


@pytest.mark.parametrize("name", backends.RESTATED)
def test_the_kernels_were_last_matched_to_the_present_torch_code(name):
    assert backends.digest_of(name) == backends.RESTATED[name], (
        "Every run takes torch. Change the kernels alike, or give your new option fused=False; "
        "then paste into RESTATED what this prints: python -m ppo_mpi.tasks.backends"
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

    assert backends.edited_file() is None
    monkeypatch.setattr(Distribution, "entropy", lambda self, params: 0 * params.sum(-1))
    assert backends.edited_file() == "nets/distributions.py"
    monkeypatch.setattr(losses, "value_error", partial(losses.value_error))
    assert backends.edited_file() == "learn/losses.py"
