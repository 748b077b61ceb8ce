"""The rollout loop. `program.py` compiles a copy for each environment, with these names bound."""

from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.tasks.compiled.native import GENERATOR_WORDS, address_of, call, generator_at

_BOUND_LATER: Any = None
# The environment's functions, and those that view its arrays at a row's addresses.
start = advance = observe = legal = clear = settle = state_at = elapsed_at = Params = _BOUND_LATER
HAS_MASK = ACTION_IS_INT = SQUASHES = _BOUND_LATER

# An environment's row of addresses: its generator, its count of steps, then its state's arrays.
ELAPSED, STATE = GENERATOR_WORDS, GENERATOR_WORDS + 1
# The function that is running is noted, since an exception from compiled code has no traceback.
RUNNING = "advance", "observe", "start", "legal"
TERMINATED, TRUNCATED = 1, 2


class Record(NamedTuple):
    """Arrays are [steps, envs, ...]. `obs` and `mask` have one step more, the first given."""

    obs: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    logp: np.ndarray
    value: np.ndarray
    reward: np.ndarray
    ending: np.ndarray
    # Written only where an episode ends.
    final_obs: np.ndarray
    # [envs, size], changed in place; [chunks, envs, size]; and beside `final_obs`.
    memory: np.ndarray
    memory_starts: np.ndarray
    final_memory: np.ndarray
    # The step, the environment, and the index into RUNNING.
    place: np.ndarray


def play(
    begin: int, end: int, limit: int, chunk: int, act: int, model: int, key: int,
    noise: Any, table: Any, values: Any, bounds: Any,
    obs: Any, mask: Any, action: Any, logp: Any, value: Any, reward: Any, ending: Any,
    final_obs: Any, memory: Any, memory_starts: Any, final_memory: Any, place: Any,
    seen: Any, flat_seen: Any, chosen: Any, flat_chosen: Any,
) -> None:  # fmt: skip
    """Steps `begin` to `end` of a Record. If `act` is 0 the actions are given.

    `seen` and `chosen` are the observation and action that the environment's functions get.
    """
    params, count, size = Params(*values), len(table), memory.shape[1]
    for t in range(begin, end):
        if size and t % chunk == 0:
            for e in range(count):
                for i in range(size):
                    memory_starts[t // chunk, e, i] = memory[e, i]
        if act:
            given = address_of(obs, t), address_of(mask, t) if HAS_MASK else 0, address_of(noise, t)
            rest = address_of(memory, 0) if size else 0, key + t, count
            found = address_of(action, t), address_of(logp, t), address_of(value, t)
            call(act, (model,) + given + rest + found)  # noqa: RUF005
        for e in range(count):
            row = table[e]
            state, rng, elapsed = state_at(row), generator_at(row), elapsed_at(row)
            place[0], place[1], place[2] = t, e, 0
            for i in range(len(flat_chosen)):  # ActionLeaf.decode
                x = np.tanh(action[t, e, i]) if SQUASHES else action[t, e, i]
                x = bounds[0, i] + bounds[1, i] * x
                flat_chosen[i] = min(max(x, bounds[2, i]), bounds[3, i])
            if ACTION_IS_INT:
                reward[t, e], terminated = advance(state, flat_chosen[0], params, rng)
            else:
                reward[t, e], terminated = advance(state, chosen, params, rng)
            elapsed[0] += 1
            over = TERMINATED if terminated else TRUNCATED if elapsed[0] >= limit else 0
            ending[t, e] = over
            while True:
                place[2] = 1
                for i in range(len(flat_seen)):
                    flat_seen[i] = 0
                observe(state, params, seen)
                target = final_obs[t, e] if over else obs[t + 1, e]
                for i in range(len(flat_seen)):
                    target[i] = flat_seen[i]
                if not over:
                    break
                for i in range(size):
                    final_memory[t, e, i], memory[e, i] = memory[e, i], 0
                place[2], elapsed[0], over = 2, 0, 0
                clear(state)
                start(state, params, rng)
                settle(state)
            if HAS_MASK:
                place[2] = 3
                legal(state, params, mask[t + 1, e])
