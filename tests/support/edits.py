"""Models, losses and callbacks as researchers write them, for holding one backend to the other."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters

from tests.support.runs import tiny

SWITCHES = {"skip": False}
IS_WIDE = False
QUICK = {"num_envs": 4, "shards": 2, "rollout_steps": 8, "batch_size": 16, "total_steps": 96}
QUICK |= {"lr": 0.02, "hidden": (8,), "vector": "sync", "tensorboard": False}


@dataclass
class Settings:
    deep: bool = False
    extra_1: bool = False


class Switched(nn.Module):
    """Any of its switches adds the second layer."""

    of_class = False

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.config, self.flags, self.cuts = Settings(), np.zeros(2, bool), False
        self.first, self.second = nn.Linear(observation_space.shape[0], 8), nn.Linear(8, 8)
        self.drop, self.act = nn.Dropout(0.5), nn.ELU()

    def is_deep(self):
        outside = SWITCHES["skip"] or IS_WIDE or os.getenv("SWITCHED_DEEP")
        outside = outside or any(getattr(self.config, f"extra_{n}") for n in [1])
        return self.config.deep or self.of_class or self.flags[1] or outside

    def forward(self, x):
        x = self.drop(self.act(self.first(x)))
        x = x + x.detach() if self.cuts else x + x
        return self.second(x).tanh() if self.is_deep() else x


def half_frozen(observation_space, action_space):
    first = nn.Linear(observation_space.shape[0], 8).requires_grad_(False)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(8, 8))


def own(model):
    return model.trunk.encoder.network


def new_layer(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    vector_to_parameters(torch.linspace(-0.3, 0.3, (inputs + 1) * outputs), layer.parameters())
    return layer


def _assign_data(model, patch):
    model.policy_head.weight.data = model.policy_head.weight.data.flip(0) + 0.1


def _assign_state(model, patch):
    model.load_state_dict({k: t * 0.7 for k, t in model.state_dict().items()}, assign=True)


def _new_head(model, patch):
    model.policy_head = new_layer(*model.policy_head.weight.shape[::-1])


def _added_layer(model, patch):
    model.value_head = nn.Sequential(model.value_head, nn.Tanh(), new_layer(1, 1))


# Each takes the model and a MonkeyPatch. After these the kernels can go on.
WRITES = {
    "data": _assign_data,
    "vector": lambda m, _: vector_to_parameters(
        0.5 * parameters_to_vector(m.parameters()).detach(), m.parameters()
    ),
    "state": lambda m, _: m.load_state_dict({k: t / 2 for k, t in m.state_dict().items()}),
    "assigned state": _assign_state,
    "new head": _new_head,
    "note": lambda m, _: setattr(m, "note", 1),
}
CHANGES = {
    "freeze": lambda m, _: m.policy_head.requires_grad_(False),
    "freeze all": lambda m, _: m.requires_grad_(False),
    "added layer": _added_layer,
    "prune": lambda m, _: prune.l1_unstructured(m.value_head, "weight", 0.5),
    "weight norm": lambda m, _: parametrizations.weight_norm(m.value_head),
    "output hook": lambda m, _: m.value_head.register_forward_hook(lambda *call: 3 * call[2]),
    "gradient hook": lambda m, _: m.value_head.bias.register_hook(torch.neg),
    "forward": lambda m, _: setattr(m.value_head, "forward", lambda x: x[:, :1]),
    "torch patched": lambda _, patch: patch.setattr(
        nn.Linear, "forward", lambda self, x: nn.functional.linear(x, self.weight)
    ),
}
OF_BUILT_IN = {"activation": lambda m, _: m.trunk.encoder.vector.__setitem__(1, nn.Softsign())}
OF_SWITCHED = {
    "config": lambda m, _: setattr(own(m).config, "deep", True),
    "computed name": lambda m, _: setattr(own(m).config, "extra_1", True),
    "global": lambda _, patch: patch.setitem(globals(), "IS_WIDE", True),
    "global dict": lambda _, patch: patch.setitem(SWITCHES, "skip", True),
    "class": lambda _, patch: patch.setattr(Switched, "of_class", True),
    "over class": lambda m, _: setattr(own(m), "of_class", True),
    "array": lambda m, _: own(m).flags.fill(True),
    "environment": lambda _, patch: patch.setenv("SWITCHED_DEEP", "1"),
    "detach": lambda m, _: setattr(own(m), "cuts", True),
    "alpha": lambda m, _: setattr(own(m).act, "alpha", 0.2),
    "train": lambda m, _: m.train(),
}


def at_step(when, change, patch=None):
    return lambda trainer, epoch, step: step == when and change(trainer.model, patch)


def trained(out, callback=None, **options):
    trainer = tiny(out, **QUICK | options)
    trainer.fit(callback)
    return trainer


def weights(trainer):
    return parameters_to_vector(trainer.model.parameters()).detach().numpy()
