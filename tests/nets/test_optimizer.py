import pytest
import torch

from ppo_mpi import UsageError
from tests.support.runs import rows, tiny


def test_lr_sets_the_first_group_s_step_size_and_the_others_keep_their_ratio(capsys):
    def groups(named_parameters):
        first, second, *_ = (parameter for _, parameter in named_parameters)
        made.append(torch.optim.SGD([{"params": [first]}, {"params": [second], "lr": 0.1}], lr=0.4))
        return made[0]

    made = []
    tiny("run", optimizer=groups, lr=0.2, lr_schedule="linear").fit()
    assert rows("run", "epochs")[-1]["lr"] == pytest.approx(0.05)
    assert [group["lr"] for group in made[0].param_groups] == pytest.approx([0.05, 0.0125])
    warnings = capsys.readouterr().err
    assert "pass lr=0.4" in warnings
    assert "leaves out value_trunk.encoder.vector.0.weight" in warnings


class Assigning(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data = parameter.data - group["lr"] * parameter.grad


def test_an_optimiser_that_assigns_new_tensors_still_trains_the_saved_weights():
    trainers = [
        tiny(kind.__name__, optimizer=kind, lr=0.1) for kind in (Assigning, torch.optim.SGD)
    ]
    for trainer in trainers:
        trainer.fit()
    assigned, in_place = (trainer._task.policy.backend.vectors()["weights"] for trainer in trainers)
    assert assigned == pytest.approx(in_place, abs=1e-5)


class Exploding(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].data.fill_(torch.nan)


class Unstorable(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["file"] = object()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": "sgd"}, "adam, soap, or module:name"),
        ({"optimizer": lambda named: None}, "returned a NoneType"),
        ({"optimizer": lambda named: torch.optim.LBFGS([p for _, p in named])}, "needs a closure"),
        ({"optimizer": lambda named: torch.optim.SGD([torch.zeros(1)])}, "was not given"),
        ({"optimizer": Exploding}, r"optimizer=.*Exploding.* left .*weight, \[16, 4\], not finite"),
        ({"optimizer": Unstorable}, "cannot be checkpointed"),
        ({"optimizer": "torch.optim:SGD", "weight_decay": 0.1}, "weight_decay has no effect"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **options).fit()
