"""An epoch's gradient steps in one call: what `learn/steps.py` does in Python, with its bits.

A rank in this loop and a rank in that one write the same rows and meet at the same points, so each
may take either. This one stops at any step that is out of the ordinary, with the shards' gradients
summed and not applied, and leaves the rest of the epoch to Python.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.config.options import Config
from ppo_mpi.kernels.adam import AT, COUNT, EWMA_SHARE, STEP
from ppo_mpi.kernels.blocks import (
    ADDRESS,
    ARRAY_TABLE,
    ARRAY_WORDS,
    ARRAYS,
    ITEM_BYTES,
    add_share,
    find_buffer,
    run_block,
)
from ppo_mpi.kernels.compiler import Kernel, inlined
from ppo_mpi.kernels.losses import MOST_FIGURES, POLICY_FIGURES, Learning
from ppo_mpi.kernels.matrix import add_rows, copy_rows
from ppo_mpi.kernels.meeting import M, Meeting, meet, now
from ppo_mpi.kernels.pointers import (
    copy_bytes,
    doubles,
    floats,
    octets,
    python_raises,
    release_gil,
    take_gil,
    words,
)
from ppo_mpi.kernels.soap import Sharing
from ppo_mpi.kernels.tape import Matrix, Run, Tape, aligned_rows
from ppo_mpi.kernels.weights import Model
from ppo_mpi.nets.backend import Rules, Taken
from ppo_mpi.parallel.sums import Addition, HostSum, Steps, Wait

# Python then hears signals, and shows the watchdog some progress.
_NANOSECONDS_BETWEEN_BEATS = 50_000_000
_KL = POLICY_FIGURES.index("approx_kl")


class _Job(NamedTuple):
    """The words that steer the loop. Plural names are of addresses."""

    # These come from the rank and its sum over shards.
    own: int
    of_run: int
    meeting: int
    beat: int
    turns: int
    totals: int
    size: int
    record: int
    settings: int
    halves: int
    counts: int
    variance_tape: int
    # These from the epoch.
    gradient_tape: int
    step_tape: int
    valid: int
    steps_a_row: int
    noise_interval: int
    noise_offset: int
    noise_rows: int
    # These move on as it goes.
    step: int
    stop: int
    turn: int


J: Any = _Job._make(range(len(_Job._fields)))
_OF_EPOCH = slice(J.gradient_tape, J.step + 1)
# After the words come these, in float64; and then the address and bytes of each array of the call.
_KL_BASE, _TARGET_KL, _EWMA_DECAY, _EWMA_WEIGHT, _BUFFERS = range(len(J), len(J) + 5)
# The call's arrays: these, and then each shard's order of rows and its fields.
_SIZES, _STAGE, _FIGURES, _RESULTS, _SHARDS = range(5)
# For each step and shard, the loss sums are followed by the weight.
_COLUMNS, _MOST_ARRAYS = MOST_FIGURES + 1, 32


class CompiledEpochs:
    """Of one policy, on one rank."""

    def __init__(
        self,
        model: Model,
        learning_for: Callable[[Tree, Config], Learning],
        summed: HostSum,
        meeting: Meeting,
    ) -> None:
        self._model, self._learning_for = model, learning_for
        self._summed, self._meeting, self._pulse = summed, meeting, meeting.pulse
        own, shards = len(summed.rows()), model.spec.config.shards
        self._job = np.zeros(_BUFFERS + 2 * (_SHARDS + own * _MOST_ARRAYS), np.int64)
        self._address, self._reals = self._job.ctypes.data, self._job.view(np.float64)
        self._stage = np.zeros(0, np.uint8)
        self._sums = [self._summing(steps) for _, steps in summed.turns]
        each = zip(summed.turns, self._sums, strict=True)
        turns = [(t.address, rows.ctypes.data, rows.strides[0]) for (rows, _), t in each]
        self._turns, self._half = np.array(turns, np.int64), aligned_rows(1, model.size + _COLUMNS)
        self._callback, self._run = self._beat, Run(_run.address)
        self._job[: J.gradient_tape] = (
            *(own, shards, meeting.address, id(self._callback)),
            *(self._turns.ctypes.data, summed.result.ctypes.data, model.size),
            *(model.record.ctypes.data, model.settings.ctypes.data, self._half.ctypes.data),
            *(model.halves.ctypes.data, model.variance.address),
        )

    @staticmethod
    def compile(model: Model) -> list[int]:
        own = [kernel.address for kernel in (_run, add_rows, copy_rows)]
        return [model.variance.address, *Meeting.compile(), Sharing.compile(), *own]

    def begin(
        self,
        data: Sequence[Tree],
        orders: Sequence[np.ndarray],
        sizes: np.ndarray,
        plan: Config,
        rules: Rules,
    ) -> None:
        padded = [rows for rows in data if "valid" in rows]
        learning = self._learning_for((padded or data)[0], plan)
        fields: list[np.ndarray] = []
        for rows, order in zip(data, orders, strict=True):
            if padded and "valid" not in rows:
                rows = rows | {"valid": np.ones(rows["target"].shape, bool)}
            assert rows.keys() == (padded or data)[0].keys(), "one tape serves all shards"
            fields += order, *map(np.ascontiguousarray, learning.arrays_of(rows))
        tape, stepping = learning.tape, self._model.stepping(rules.update)
        assert len(tape.arrays) <= _MOST_ARRAYS
        self._learning, self._told = learning, 0
        if (needed := learning.row_bytes * int(sizes.max(axis=1).sum())) > len(self._stage):
            self._stage = np.zeros(needed, np.uint8)
        self._figures = np.zeros((sizes.shape[1], len(sizes), _COLUMNS), np.float32)
        self._results = np.empty((sizes.shape[1], 4), np.float32)
        self._arrays = [sizes, self._stage, self._figures, self._results, *fields]
        valid = tape.arrays["valid"].index if "valid" in tape.arrays else -1
        self._job[_OF_EPOCH] = tape.address, stepping.address, valid, tape.steps, *rules.noise, 0
        self._reals[_KL_BASE:_BUFFERS] = *rules.kl, *rules.ewma

    def take(self, steps: int) -> None:
        self._job[J.stop], self._job[J.turn] = self._told + steps, self._summed.turn
        if (unfit := self._run(self._address, self._arrays, len(self._arrays))) >= 0:
            found = self._arrays[unfit]
            raise ValueError(f"The kernels cannot take {found.dtype} {found.shape}.")

    def taken(self) -> Taken:
        first = self._told
        self._told, _, self._summed.turn = self._job[J.step : len(J)].tolist()
        self._pulse.beats += 1
        self._meeting.report()
        kl_base, _, _, ewma_weight = self._reals[_KL_BASE:_BUFFERS].tolist()
        return Taken(self._results[first : self._told], kl_base, ewma_weight)

    def end(self) -> tuple[tuple[str, ...], np.ndarray]:
        self._arrays.clear()
        return self._learning.figures, self._figures[: self._told]

    def _beat(self) -> None:
        self._pulse.beats += 1

    def _summing(self, steps: Steps) -> Tape:
        tape, meeting = Tape(), self._meeting
        meets = meeting.shared and meeting.shared.meet
        tape.array("unused", 1)
        for step in steps:
            inner = step.steps if isinstance(step, Wait) else [step]
            if not all(isinstance(part, Addition) or part == meets for part in inner):
                meeting.add_call(tape, step)  # it calls MPI
                continue
            for part in inner:
                if not isinstance(part, Addition):
                    tape.call(meet, meeting.place)
                    continue
                rows = [Matrix(row, len(row), 0) for row in (*part.terms, part.out)]
                tape.call(add_rows if len(rows) == 3 else copy_rows, *rows)
        return tape.link()


@inlined
def _array(address: int, index: int) -> int:
    return words(address, _BUFFERS)[2 * index]


@Kernel
def _run_once(tape: int, first: int, second: int) -> None:
    """On one item, with these as its first and last arrays."""
    header = words(tape, 0)
    table = words(header[ARRAY_TABLE], ADDRESS)
    table[(header[ARRAYS] - 1) * ARRAY_WORDS], table[0] = second, first
    add_share(tape, 1)
    run_block(tape)


@Kernel
def _add_rows(address: int, shard: int, count: int, stage: int, sums: int) -> int:
    """Gather the next rows of the shard's order onto the stage, and give them to the tape.

    The loss sums go to `sums`, with the weight. Returns where the stage is free again.
    """
    job = words(address, 0)
    tape = words(job[J.gradient_tape], 0)
    fields = tape[ARRAYS] - 2
    first = _SHARDS + shard * (fields + 1)
    order, weight = words(_array(address, first), 0), count * job[J.steps_a_row]
    for index in range(fields):
        array = words(tape[ARRAY_TABLE], index * ARRAY_WORDS)
        source, size, array[ADDRESS] = _array(address, first + 1 + index), array[ITEM_BYTES], stage
        if size == 4:
            for row in range(count):
                copy_bytes(source + 4 * order[row], stage + 4 * row, 4)
        else:
            for row in range(count if size else 0):
                copy_bytes(source + size * order[row], stage + size * row, size)
        if index == job[J.valid]:
            for place in range(count * size):
                weight -= octets(stage, place)[0] == 0
        stage += count * size
    words(tape[ARRAY_TABLE], fields * ARRAY_WORDS)[ADDRESS] = sums
    add_share(job[J.gradient_tape], count)
    floats(sums, MOST_FIGURES)[0] = weight
    return stage


@Kernel
def _find_gradients(address: int, steps: int) -> None:
    """Fill each shard's row, with its trailer."""
    job = words(address, 0)
    tape, step, size = job[J.gradient_tape], job[J.step], job[J.size]
    gradient = words(words(tape, 0)[ARRAY_TABLE], (words(tape, 0)[ARRAYS] - 1) * ARRAY_WORDS)
    turn, sizes = words(job[J.turns], 3 * job[J.turn]), words(_array(address, _SIZES), step)
    figures = _array(address, _FIGURES) + 4 * _COLUMNS * job[J.own] * step
    stage = _array(address, _STAGE)
    for shard in range(job[J.own]):
        gradient[ADDRESS] = turn[1] + shard * turn[2]
        count, sums = sizes[shard * steps], figures + 4 * _COLUMNS * shard
        stage = _add_rows(address, shard, count, stage, sums)
    run_block(tape)
    interval, fields = job[J.noise_interval], words(tape, 0)[ARRAYS] - 2
    for shard in range(job[J.own]):
        row, count = turn[1] + shard * turn[2], sizes[shard * steps]
        sums, trailer = floats(figures, _COLUMNS * shard), floats(row, size)
        trailer[0], trailer[1], trailer[2] = sums[MOST_FIGURES], sums[_KL], 0
        trailer[3], trailer[4] = 0, 1
        half = min(count // 2, job[J.noise_rows])
        if half and interval and (job[J.noise_offset] + step) % interval == 0:
            gradient[ADDRESS], stage = job[J.halves], _array(address, _STAGE)
            _add_rows(address, shard, half, stage, job[J.halves] + 4 * size)
            run_block(tape)
            counts = doubles(job[J.counts], 0)
            counts[0], counts[1] = floats(job[J.halves], size)[MOST_FIGURES], trailer[0]
            _run_once(job[J.variance_tape], job[J.halves], row)
            trailer[2], trailer[3] = counts[2], 1
        words(address, _BUFFERS)[2 * (_SHARDS + shard * (fields + 1))] += 8 * count  # its order


@Kernel
def _take_step(address: int) -> int:
    """With the sum at hand. Returns 0, and changes nothing, if the step is Python's to judge."""
    job, reals = words(address, 0), doubles(address, 0)
    trailer, record = floats(job[J.totals], job[J.size]), doubles(job[J.record], 0)
    kl = np.float64(trailer[1]) / np.float64(trailer[0])
    has_raised = words(job[J.meeting], 0)[M.has_raised]
    if has_raised or trailer[4] < job[J.of_run] or not math.isfinite(kl):
        return 0
    if math.isnan(reals[_KL_BASE]):
        reals[_KL_BASE] = kl
    if kl - reals[_KL_BASE] > reals[_TARGET_KL]:
        return 0
    weight = 1 + reals[_EWMA_DECAY] * reals[_EWMA_WEIGHT]
    record[COUNT], record[EWMA_SHARE] = trailer[0], 1 / weight
    _run_once(job[J.step_tape], job[J.totals], job[J.totals])
    norm = floats(job[J.settings], AT.norm)[0]
    if not math.isfinite(norm):
        return 0
    result = floats(_array(address, _RESULTS), 4 * job[J.step])
    result[0], result[1], result[2], result[3] = norm, trailer[0], trailer[2], trailer[3]
    reals[_EWMA_WEIGHT] = weight
    record[STEP] += 1
    return 1


@Kernel
def _run(address: int, arrays: int, count: int) -> int:
    """Returns −1, or the index of an array that does not fit."""
    job, buffers = words(address, 0), words(address, _BUFFERS)
    tape = words(job[J.gradient_tape], 0)
    for index in range(0 if job[J.step] else count):
        if not find_buffer(
            job[J.gradient_tape], arrays, index, address + 8 * (_BUFFERS + 2 * index)
        ):
            return index
    for first in range(_SHARDS, count, tape[ARRAYS] - 1):
        items = buffers[2 * first + 3] // words(tape[ARRAY_TABLE], 0)[ITEM_BYTES]
        for index in range(tape[ARRAYS] - 2):
            size = items * words(tape[ARRAY_TABLE], index * ARRAY_WORDS)[ITEM_BYTES]
            if buffers[2 * (first + 1 + index) + 1] != size:
                return first + 1 + index
    steps, thread = buffers[2 * _SIZES + 1] // (8 * job[J.own]), release_gil()
    meeting = words(job[J.meeting], 0)
    next_beat = now(job[J.meeting]) + _NANOSECONDS_BETWEEN_BEATS
    while job[J.step] < job[J.stop] and not meeting[M.has_raised]:
        _find_gradients(address, steps)
        _run_once(words(job[J.turns], 3 * job[J.turn])[0], 0, 0)
        job[J.turn] ^= 1
        if not _take_step(address):
            break
        job[J.step] += 1
        if now(job[J.meeting]) > next_beat:
            meeting[M.has_raised] = python_raises(job[J.beat])
            next_beat = now(job[J.meeting]) + _NANOSECONDS_BETWEEN_BEATS
    take_gil(thread)
    return -1
