"""A resume with a model whose code was edited, and which has as many weights as before."""

import pytest
from torch import nn

from ppo_mpi import Trainer, UsageError
from tests.support.runs import rows, then_stop, tiny


class Layers(nn.Module):
    """The layers are declared in the order of `names`, and called in that of the alphabet."""

    def __init__(self, observation_space, action_space, names="ab"):
        super().__init__()
        self.calls = sorted(names)
        for name in names:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        return getattr(self, self.calls[1])(getattr(self, self.calls[0])(x).tanh())


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_layers_may_be_renamed_but_not_declared_in_another_order(backend):
    def model(names):
        return lambda *spaces: Layers(*spaces, names)

    options = {"env": "CartPole-v1", "backend": backend, "model": model("ab"), "total_steps": 256}
    tiny("whole", **options).fit()
    tiny("run", **options).fit(then_stop(lambda *_: None, 1))
    for names in "ba", "ca":
        with pytest.raises(UsageError, match=rf"has .*a\.weight.* now has .*{names[0]}\.weight"):
            Trainer(resume="run", model=model(names)).fit()
    Trainer(resume="run", model=model("cd")).fit()
    assert rows("run", "epochs") == rows("whole", "epochs")


def padded(count):
    return lambda *_: nn.Sequential(
        *[nn.Identity()] * count, nn.Linear(4, 4), nn.LeakyReLU(), nn.Linear(4, 4)
    )


def numbered(first):
    return lambda *spaces: Layers(*spaces, [f"fc{first}", f"fc{first + 1}"])


@pytest.mark.parametrize("models", [(padded(0), padded(2)), (numbered(1), numbered(0))])
def test_layers_may_be_renumbered(models):
    options = {"env": "CartPole-v1", "backend": "torch", "model": models[0], "total_steps": 256}
    tiny("whole", **options).fit()
    tiny("run", **options).fit(then_stop(lambda *_: None, 1))
    Trainer(resume="run", model=models[1]).fit()
    assert rows("run", "epochs") == rows("whole", "epochs")


def test_a_setting_that_finds_no_layer_is_named(capsys):
    def steepen(trainer, *_):
        for layer in trainer.model.modules():
            if isinstance(layer, nn.LeakyReLU):
                layer.negative_slope = 0.9

    tiny("run", env="CartPole-v1", backend="torch", model=padded(0)).fit(then_stop(steepen, 1))
    Trainer(resume="run", model=padded(1)).fit()
    assert "1.negative_slope, which the network does not have" in capsys.readouterr().err
