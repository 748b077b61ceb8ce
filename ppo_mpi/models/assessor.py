"""What autograd needs of a module in order to train it."""

from abc import ABC, abstractmethod

from torch import nn

from ppo_mpi.functional.trees import Tree


class Assessor(nn.Module, ABC):
    @abstractmethod
    def assess(self, batch: Tree) -> Tree:
        """What the losses need to know of a minibatch, each shaped like its `target`."""

    def as_user_sees(self, batch: Tree) -> Tree:
        """The minibatch for a user's loss."""
        return batch

    def constrain(self) -> None:
        """Called after each optimiser step."""
