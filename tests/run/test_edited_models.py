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
    with pytest.raises(UsageError, match=r"checkpoint has .*a\.weight.* now has .*b\.weight"):
        Trainer(resume="run", model=model("ba")).fit()
    Trainer(resume="run", model=model("bc")).fit()
    assert rows("run", "epochs") == rows("whole", "epochs")
