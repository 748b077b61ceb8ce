"""`nets/layers.py`: nn.GRUCell and nn.LSTMCell, through time and with resets.

The kernels take `first` [sequences, steps], which is 1 where an episode starts. `state` has a row
for each sequence, and moves on in place. All else has a row for each step, sequence by sequence.
`driven` is the inputs' part of the gates, which an ordinary linear layer has made for all steps.
"""

from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.lanes import sigmoid, tanh, where
from ppo_mpi.kernels.layers import add_weight_gradients
from ppo_mpi.kernels.matrix import Rows, Scalars, every, matmul, section
from ppo_mpi.kernels.tape import Matrix, Parameter, Tape


def cell(
    tape: Tape, driven: Matrix, weight: Parameter, bias: Parameter, first: Matrix, state: Matrix
) -> Matrix:
    """The output of each step. A state of twice the output's width is an LSTM's."""
    size = weight.value.width
    is_lstm = state.width == 2 * size
    before, gates, squashed = tape.rows(state.width), tape.like(driven), tape.rows(size)
    kept, y = (before, gates, squashed), tape.rows(size)
    forward = _lstm if is_lstm else _gru
    tape.call(forward, first, driven, weight.flipped, bias.value, state, *kept, y)

    def backward(dy: Matrix) -> None:
        d_state = tape.rows(state.width, per_item=True)
        tape.copy(tape.constant(0, state.width), d_state)
        d_gates = d_driven = tape.new_gradient(driven)
        if is_lstm:
            tape.call(_lstm_backward, first, weight.value, *kept, dy, d_state, d_gates)
        else:
            d_gates = tape.like(driven)
            tape.call(_gru_backward, first, weight.value, *kept, dy, d_state, d_gates, d_driven)
        add_weight_gradients(tape, before.columns(0, size), d_gates, weight, bias)

    return tape.record(y, backward)


@Kernel
def _carry(sequences: int, first: Scalars, step: int, source: Rows, target: Rows) -> None:
    """target = source.masked_fill(first[:, step, None], 0)."""
    for sequence in range(sequences):
        starts = first[sequence, step] > 0
        for i in range(0, target.width, LANES):
            target[sequence, i] = where(starts, 0, source[sequence, i])


@Kernel
def _gru(
    sequences: int,
    first: Scalars,
    driven: Rows,
    weight: Rows,
    bias: Rows,
    state: Rows,
    before: Rows,
    gates: Rows,
    candidate: Rows,
    y: Rows,
) -> None:
    """Leaves in `gates` the reset gate, the update gate and the state's part of the candidate."""
    steps, size = first.width, y.width
    resets, updates = section(gates, 0, size), section(gates, 1, size)
    for step in range(steps):
        _carry(sequences, first, step, state, every(before, step, steps))
        matmul(sequences, every(before, step, steps), weight, bias, every(gates, step, steps))
        for sequence in range(sequences):
            row = sequence * steps + step
            for i in range(0, 2 * size, LANES):
                section(gates, 0, 2 * size)[row, i] = sigmoid(driven[row, i] + gates[row, i])
            for i in range(0, size, LANES):
                last = 2 * size + i
                candidate[row, i] = new = tanh(
                    driven[row, last] + resets[row, i] * gates[row, last]
                )
                y[row, i] = state[sequence, i] = new + updates[row, i] * (before[row, i] - new)


@Kernel
def _gru_backward(
    sequences: int,
    first: Scalars,
    weight: Rows,
    before: Rows,
    gates: Rows,
    candidate: Rows,
    dy: Rows,
    d_state: Rows,
    d_gates: Rows,
    d_driven: Rows,
) -> None:
    steps, size = first.width, dy.width
    for step in range(steps - 1, -1, -1):
        for sequence in range(sequences):
            row = sequence * steps + step
            for i in range(0, size, LANES):
                reset, update, new = gates[row, i], gates[row, size + i], candidate[row, i]
                d_output = dy[row, i] + d_state[sequence, i]
                d_new = d_output * (1 - update) * (1 - new * new)
                d_reset = d_new * gates[row, 2 * size + i] * reset * (1 - reset)
                d_update = d_output * (before[row, i] - new) * update * (1 - update)
                section(d_gates, 0, size)[row, i] = section(d_driven, 0, size)[row, i] = d_reset
                section(d_gates, 1, size)[row, i] = section(d_driven, 1, size)[row, i] = d_update
                section(d_gates, 2, size)[row, i] = d_new * reset
                section(d_driven, 2, size)[row, i] = d_new
                d_state[sequence, i] = d_output * update
        matmul(sequences, every(d_gates, step, steps), weight, d_state, d_state)
        _carry(sequences, first, step, d_state, d_state)


@Kernel
def _lstm(
    sequences: int,
    first: Scalars,
    driven: Rows,
    weight: Rows,
    bias: Rows,
    state: Rows,
    before: Rows,
    gates: Rows,
    squashed: Rows,
    y: Rows,
) -> None:
    """The state is the output, then the cell. Leaves the gates in `gates`, and tanh of the cell."""
    steps, size = first.width, y.width
    for step in range(steps):
        _carry(sequences, first, step, state, every(before, step, steps))
        outputs = every(section(before, 0, size), step, steps)
        matmul(sequences, outputs, weight, bias, every(gates, step, steps))
        for sequence in range(sequences):
            row = sequence * steps + step
            for index in range(4):
                gate, inputs = section(gates, index, size), section(driven, index, size)
                for i in range(0, size, LANES):
                    x = gate[row, i] + inputs[row, i]
                    gate[row, i] = tanh(x) if index == 2 else sigmoid(x)
            for i in range(0, size, LANES):
                admit, keep, new = gates[row, i], gates[row, size + i], gates[row, 2 * size + i]
                state[sequence, size + i] = memory = keep * before[row, size + i] + admit * new
                squashed[row, i] = shown = tanh(memory)
                y[row, i] = section(state, 0, size)[sequence, i] = gates[row, 3 * size + i] * shown


@Kernel
def _lstm_backward(
    sequences: int,
    first: Scalars,
    weight: Rows,
    before: Rows,
    gates: Rows,
    squashed: Rows,
    dy: Rows,
    d_state: Rows,
    d_gates: Rows,
) -> None:
    steps, size = first.width, dy.width
    d_outputs, d_cells = section(d_state, 0, size), section(d_state, 1, size)
    for step in range(steps - 1, -1, -1):
        for sequence in range(sequences):
            row = sequence * steps + step
            for i in range(0, size, LANES):
                admit, keep, new = gates[row, i], gates[row, size + i], gates[row, 2 * size + i]
                show, shown = gates[row, 3 * size + i], squashed[row, i]
                d_output = dy[row, i] + d_outputs[sequence, i]
                d_cell = d_cells[sequence, i] + d_output * show * (1 - shown * shown)
                old = before[row, size + i]
                section(d_gates, 0, size)[row, i] = d_cell * new * admit * (1 - admit)
                section(d_gates, 1, size)[row, i] = d_cell * old * keep * (1 - keep)
                section(d_gates, 2, size)[row, i] = d_cell * admit * (1 - new * new)
                section(d_gates, 3, size)[row, i] = d_output * shown * show * (1 - show)
                d_outputs[sequence, i], d_cells[sequence, i] = 0, d_cell * keep
        matmul(sequences, every(d_gates, step, steps), weight, d_outputs, d_outputs)
        _carry(sequences, first, step, d_state, d_state)
