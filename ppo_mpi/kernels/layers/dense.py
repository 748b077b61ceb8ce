"""torch.nn.functional.linear, and the sums over rows that make a weight's gradient."""

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.copies import transpose
from ppo_mpi.kernels.cpu import LANES
from ppo_mpi.kernels.lanes import lane_numbers, lanes, total, where
from ppo_mpi.kernels.matmul import matmul
from ppo_mpi.kernels.matrix import Columns, Rows, Scalars, transposed
from ppo_mpi.kernels.program import Buffer, Matrix
from ppo_mpi.kernels.tape import Parameter, Tape


def linear(
    tape: Tape, x: Matrix, weight: Parameter, bias: Parameter | None, by_columns: bool = False
) -> Matrix:
    width = weight.flipped.width
    start = bias.value if bias else tape.constant(0, width)
    if by_columns:
        y = tape.columns(width)
        tape.call(_linear_to_columns, x, weight.value, start, tape.columns(x.width), y)
    else:
        tape.call(matmul, x, weight.flipped, start, y := tape.rows(width))

    def backward(dy: Matrix) -> None:
        add_weight_gradients(tape, x, dy, weight, bias)
        if tape.needs_gradient(x):
            tape.call(matmul, dy, weight.value, tape.constant(0, x.width), tape.new_gradient(x))

    return tape.record(y, backward)


def add_weight_gradients(
    tape: Tape, x: Matrix, dy: Matrix, weight: Parameter, bias: Parameter | None
) -> None:
    if x.width % LANES and x.width < 4 * LANES and not dy.is_by_columns:
        product = Matrix(Buffer(x.width * dy.width), dy.width, dy.width)
        zeros = tape.constant(0, dy.width)
        tape.call(_add_narrow_product, dy, x, zeros, product, tape.gradient_of(weight))
    else:
        tape.call(_add_product, dy, x, tape.gradient_of(weight))
    if bias:
        add_bias_gradient(tape, dy, bias)


def add_bias_gradient(tape: Tape, dy: Matrix, bias: Parameter) -> None:
    if dy.is_by_columns:
        tape.call(add_column_sums, dy, tape.constant(1), tape.gradient_of(bias))
    else:
        tape.call(_add_product, tape.constant(1), dy, tape.gradient_of(bias))


@Kernel
def _linear_to_columns(
    rows: int, x: Rows, weight: Scalars, bias: Scalars, spare: Columns, y: Columns
) -> None:
    """yᵀ = bias + weight @ xᵀ, so that the lanes run along the rows."""
    padded = (rows + LANES - 1) // LANES * LANES
    transpose(padded, x, spare)
    for i in range(y.width):
        for row in range(0, rows, LANES):
            y[row, i] = bias[0, i]
    matmul(y.width, weight, transposed(spare, padded), transposed(y, padded), transposed(y, padded))


@Kernel
def _add_product(rows: int, dy: Scalars, x: Rows, out: Rows) -> None:
    """out += dyᵀ @ x."""
    matmul(dy.width, transposed(dy, rows), x, out, out)


@Kernel
def _add_narrow_product(
    rows: int, dy: Rows, x: Scalars, zeros: Rows, product: Scalars, out: Scalars
) -> None:
    """The same by way of its transpose, where x has too few columns to fill the lanes."""
    matmul(x.width, transposed(x, rows), dy, zeros, product)
    for i in range(x.width):
        for output in range(dy.width):
            out[output, i] += product[i, output]


@Kernel
def add_column_sums(rows: int, x: Columns, valid: Columns, out: Scalars) -> None:
    """out += x[valid].sum(0)."""
    for i in range(x.width):
        sums = lanes(0)
        for row in range(0, rows, LANES):
            sums += where((lane_numbers() < rows - row) & (valid[row, 0] > 0), x[row, i], 0)
        out[0, i] += total(sums)
