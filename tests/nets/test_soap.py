import numpy as np
import pytest

from ppo_mpi import UsageError
from ppo_mpi.nets.backend import Update
from ppo_mpi.nets.soap import LONGEST_SIDE, Soap, turned


def descend(soap, weights, gradient_of, steps, lr, first=1, square=None):
    square = np.zeros_like(weights) if square is None else square
    for step in range(first, first + steps):
        soap.step(Update(lr, step, epsilon=1e-12), gradient_of(weights, step), weights, square)
    return square


def noise(weights, step):
    return np.random.default_rng(step).standard_normal(weights.size, np.float32)


def test_a_vector_steps_as_under_torchs_adam_with_no_momentum():
    import torch

    weights, expected = np.zeros(5, np.float32), torch.zeros(5, requires_grad=True)
    adam = torch.optim.Adam([expected], 0.1, betas=(0.0, 0.99), eps=1e-12)
    for step in 1, 2, 3:
        expected.grad = torch.from_numpy(noise(weights, step))
        adam.step()
    descend(Soap([(0, (5,))]), weights, noise, 3, 0.1)
    np.testing.assert_allclose(weights, expected.detach(), rtol=1e-5)


def test_the_first_step_on_a_gradient_of_rank_one_follows_it_with_length_lr():
    # In its own eigenbases the gradient is one entry, whose first Adam step is ±lr.
    gradient, weights = np.outer([3, 4], [1, 2, 2]).astype(np.float32), np.zeros(6, np.float32)
    update = Update(0.1, epsilon=1e-2)
    Soap([(0, (2, 3))]).step(update, gradient.flatten(), weights, np.zeros(6, np.float32))
    np.testing.assert_allclose(weights, -0.1 * gradient.ravel() / 15, atol=1e-3)


def test_a_basis_turns_to_the_eigenvectors_and_keeps_its_signs():
    moment, basis = np.array([[2, 1], [1, 2]], np.float32), np.eye(2, dtype=np.float32)
    for _ in range(20):
        basis = turned(moment, basis)
    np.testing.assert_allclose(basis, np.array([[1, -1], [1, 1]]) / 2**0.5, atol=1e-5)
    np.testing.assert_allclose(turned(0 * moment, basis), basis, atol=1e-6)


def test_correlated_inputs_slow_it_far_less_than_they_slow_elementwise_steps():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((256, 1)) + 0.05 * rng.standard_normal((256, 8))
    true = rng.standard_normal((4, 8))

    def gradient_of(weights, step):
        return ((weights.reshape(4, 8) - true) @ inputs.T @ inputs).astype(np.float32).ravel()

    errors = []
    for shape in (4, 8), (32,):
        descend(Soap([(0, shape)]), weights := np.zeros(32, np.float32), gradient_of, 300, 0.03)
        errors.append(np.square(weights - true.ravel()).mean())
    assert errors[0] < 0.05 * errors[1]


@pytest.mark.parametrize("shape", [(3, 4), (2, 2, 3, 3), (1, 7), (2, LONGEST_SIDE + 1)])
def test_its_state_carries_it_on_exactly(shape):
    whole, parts = np.zeros((2, np.prod(shape)), np.float32)
    descend(Soap([(0, shape)]), whole, noise, 20, 0.1)
    square = descend(first := Soap([(0, shape)]), parts, noise, 6, 0.1)
    (second := Soap([(0, shape)])).load_state_dict(first.state_dict())
    descend(second, parts, noise, 14, 0.1, 7, square)
    assert whole.any()
    assert whole.tobytes() == parts.tobytes()


def test_a_matrix_that_moves_in_the_vector_takes_its_bases_along():
    descend(soap := Soap([(0, (2, 2)), (4, (3, 3))]), np.zeros(13, np.float32), noise, 2, 0.1)
    kept = [side[2:] for side in soap.state_dict()["policy"] if side[0] == 1]
    soap.refit([(0, (3, 3)), (9, (5, 5))], [1, None])
    new = [[1, side, np.zeros((5, 5)), np.eye(5)] for side in (0, 1)]
    np.testing.assert_equal(soap.state_dict()["policy"], [[0, 0, *kept[0]], [0, 1, *kept[1]], *new])


def test_the_state_of_layers_in_another_order_is_refused():
    descend(soap := Soap([(0, (2, 2)), (4, (3, 3))]), np.zeros(13, np.float32), noise, 2, 0.1)
    with pytest.raises(UsageError, match="in another order"):
        Soap([(0, (3, 3)), (9, (2, 2))]).load_state_dict(soap.state_dict())
