"""Arguments after the name of a hook, a model, a distribution or an optimiser."""

import json
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError, load_policy, train
from tests.support import arguments
from tests.support.bonuses import constant
from tests.support.runs import (
    assert_same_on_one_rank,
    assert_same_run,
    rows,
    then_stop,
    tiny,
    tiny_flags,
)

AT = "tests.support.arguments:"
CONSTANT = "tests.support.bonuses:constant"
BRIEF = {"total_steps": 128, "backend": "torch", "shards": 1}
FORECAST = {"extra_reward": f"{AT}Forecast(scale=2)", "extra_loss": f"{AT}Forecast( scale=2 ).loss"}


def stored(run, name):
    return tomllib.loads(Path(run, "config.toml").read_text())[name]


def test_a_flag_each_kind_of_file_and_a_partial_give_the_run_of_a_closure():
    def closure(batch, outputs):
        return arguments.penalised(batch, outputs, 0.1, 3)

    typed = f"{AT}penalised(power=3, eps=0.10)"
    tiny("closure", policy_loss=closure, **BRIEF).fit()
    tiny("placed", policy_loss=f"{AT}penalised(0.1, 3)", **BRIEF).fit()
    assert_same_run("placed", "closure")
    tiny("partial", policy_loss=partial(arguments.penalised, power=3, eps=0.1), **BRIEF).fit()
    assert train.main(tiny_flags(out="flag", policy_loss=typed, **BRIEF)) == 0
    Path("a.toml").write_text(f'policy_loss = "{typed}"')
    Path("a.yaml").write_text(f"policy_loss: {typed}")
    Path("a.json").write_text(json.dumps({"policy_loss": typed}))
    for kind in "toml", "yaml", "json":
        tiny(kind, config=f"a.{kind}", **BRIEF).fit()
    for run in "partial", "flag", "toml", "yaml", "json":
        assert_same_run(run, "closure")
        assert stored(run, "policy_loss") == f"{AT}penalised(eps=0.1, power=3)"


def test_a_resume_takes_any_spelling_of_the_same_arguments_or_none_and_refuses_others():
    hook = partial(constant, size=np.float64(0.5), more=(1, 2))
    tiny("run", extra_reward=hook, **BRIEF).fit()
    Trainer(resume="run", total_steps=256).fit()
    Trainer(resume="run", total_steps=384, extra_reward=f"{CONSTANT}(size=.50,more=(1,2,))").fit()
    assert [row["constant"] for row in rows("run", "metrics")] == [3.5] * 3
    with pytest.raises(UsageError, match="extra_reward cannot change on resume"):
        Trainer(resume="run", extra_reward=f"{CONSTANT}(size=0.6, more=(1, 2))")


@pytest.mark.parametrize("more", [np.ones(2), [], {}, [1]])
def test_a_partial_that_holds_an_array_or_something_that_can_change_stays_an_object(more):
    tiny("run", extra_reward=partial(constant, more=more), **BRIEF).fit()
    assert stored("run", "extra_reward") == "<python partial>"


def scaled(rollout, box=None, size=0.0):
    return {"scaled": np.full(rollout["reward"].shape, box["size"] if box else size)}


def test_a_partial_whose_dict_changes_is_not_resumed_with_its_first_value():
    hook = partial(scaled, box=(box := {"size": 1.0}))
    tiny("run", extra_reward=hook, **BRIEF).fit(lambda *_: box.update(size=2.0))
    with pytest.raises(UsageError, match="extra_reward"):
        Trainer(resume="run", total_steps=384).fit()
    again = Trainer(resume="run", total_steps=384, extra_reward=partial(scaled, box=box))
    again.fit()
    assert again.metrics["scaled"] == 2


def test_a_partial_s_keywords_count_as_they_are_now():
    hook = partial(scaled, size=1.0)
    first = tiny("a", extra_reward=hook, total_steps=256)
    first.fit(lambda *_: hook.keywords.update(size=2.0))
    assert first.metrics["scaled"] == 2
    tiny("b", extra_reward=hook, **BRIEF).fit()
    assert stored("b", "extra_reward") == f"{__name__}:scaled(size=2.0)"


def test_a_module_that_two_hooks_name_is_one_seeded_object_that_trains_and_resumes():
    options = FORECAST | BRIEF | {"total_steps": 384}
    whole = tiny("whole", **options)
    whole.fit()
    module = whole.extra_reward.func
    assert (whole.extra_loss.func.__self__, module.scale) == (module, 2)
    torch.rand(3)
    cut = tiny("cut", **options)
    cut.fit(then_stop(lambda *_: None, 2))
    assert not torch.equal(cut.extra_reward.func.layer.weight, module.layer.weight)
    assert torch.equal(cut.extra_reward.func.target.weight, module.target.weight)
    assert train.main(["--resume", "cut"]) == 0
    assert_same_run("cut", "whole")
    other = tiny("other", seed=1, **FORECAST | BRIEF)
    other.fit()
    assert not torch.equal(other.extra_reward.func.target.weight, module.target.weight)


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_module_from_a_name_keeps_its_bits_on_any_rank_count(comm, shared_path):
    assert_same_on_one_rank(
        comm, shared_path, lambda out, comm: tiny(out, comm=comm, total_steps=256, **FORECAST).fit()
    )


@pytest.mark.parametrize("hook", [f"{AT}Counter(10)", partial(arguments.Counter, start=10)])
def test_each_run_has_an_object_of_its_own_whose_state_is_checkpointed(hook):
    for run in "ab":
        tiny(run, extra_reward=hook, **BRIEF).fit()
    Trainer(resume="b", total_steps=256).fit()
    assert [row["count"] for row in rows("b", "metrics")] == [11, 12]


def test_the_arguments_of_a_model_and_a_distribution_reach_the_loaded_policy():
    own = {"model": partial(arguments.network, width=7), "distribution": f"{AT}Normal(start=-2)"}
    tiny("run", env="Pendulum-v1", lr=0, **own, **BRIEF).fit()
    tensors = load_file("run/policy.safetensors")
    assert (7, 3) in [tensor.shape for tensor in tensors.values()]
    assert [t.tolist() for name, t in tensors.items() if name.endswith("own.log_std")] == [[-2]]
    assert load_policy("run").predict(np.zeros(3, np.float32)).shape == (1,)


def test_stored_arguments_pass_the_gate_only_as_they_were_run_and_hold_no_secret():
    tiny("run", extra_reward=f'{CONSTANT}(size=1, api_key="it\'s-k3y")', **BRIEF).fit()
    text = Path("run/config.toml").read_text()
    assert "k3y" not in text
    Trainer(resume="run", total_steps=256).fit()
    Path("run/config.toml").write_text(text.replace(CONSTANT, "logging:FileHandler"))
    with pytest.raises(UsageError, match="would run code that you have not run"):
        Trainer(config="run/config.toml")


@pytest.mark.parametrize(
    ("option", "named", "message"),
    [
        ("policy_loss", "penalised(epss=1)", r"takes \(batch, outputs, eps, power\).*mean eps\?"),
        ("policy_loss", "penalised", r"is called with \(batch, outputs\).*missing.*'eps'.*follow"),
        ("value_loss", "penalised(1, eps=1)", "multiple values for argument 'eps'"),
        ("policy_loss", "penalised(eps=small)", "must be Python literals"),
        ("policy_loss", "penalised(eps=1).loss", "only the class of a hook"),
        ("extra_reward", "Forecast", r"'module:Forecast\(\)'"),
        ("extra_reward", "Forecast(size=1)", r"is called with \(size\), but takes \(scale\)"),
        ("extra_loss", "Forecast().los", r"no method los\. Did you mean loss"),
        ("extra_loss", "Forecast()", r"is called with \(batch, outputs\), but takes \(rollout\)"),
        ("model", "network(widht=3)", "Did you mean width"),
        ("distribution", "Normal", "missing a required argument: 'start'"),
        ("optimizer", "torch.optim:SGD(moment=1)", "Did you mean momentum"),
        ("optimizer", "torch.optim:SGD(momentum=-1)", "cannot be made: Invalid momentum"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_the_run_has_a_folder(option, named, message):
    with pytest.raises(UsageError, match=message):
        tiny("run", env="Pendulum-v1", **{option: AT * (":" not in named) + named}, **BRIEF).fit()
    assert not Path("run").exists()
