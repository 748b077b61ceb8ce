import json

import numpy as np
import pytest

from ppo_mpi import UsageError
from ppo_mpi.buffers import ReplayBuffer, merge_reports
from tests.support.jobs import python


def test_sequence_metrics_equal_a_worked_example():
    buffer = ReplayBuffer(3)
    buffer.add({"done": np.array([[1, 1], [0, 1]], bool)})
    buffer.add({"done": np.array([[0, 0], [1, 0]], bool)})
    buffer.count_sampled([1, 1, 3])
    buffer.count_sampled([3])
    counters = {
        "num_env_steps_added": 8,
        "num_env_steps_evicted": 2,
        "num_episodes_added": 4,
        "num_episodes_evicted": 2,
        "num_env_steps_sampled": 8,
        "num_env_steps_per_sample": 6,
        "num_env_steps_reused": 4,
    }
    lasting = {f"{name}_lifetime": count for name, count in counters.items()} | {
        "num_env_steps": 6,
        "num_episodes": 2,
        "env_step_utilization": 0.75,
        "env_step_utilization_lifetime": 0.75,
        "sample_age_env_steps": (4 + 4 + 0 + 0) / 4,
        "sample_age_adds": (1 + 1 + 0 + 0) / 4,
    }
    assert buffer.get_metrics() == lasting | counters
    assert buffer.get_metrics() == lasting | dict.fromkeys(counters, 0)
    buffer.smoothing_window = 1
    metrics = buffer.get_metrics()
    assert (metrics["env_step_utilization"], metrics["env_step_utilization_lifetime"]) == (1, 0.75)


def test_without_done_a_row_is_one_step_and_no_episode_ends():
    buffer = ReplayBuffer(9)
    buffer.add({"obs": np.ones((3, 5))})
    metrics = buffer.get_metrics()
    assert (metrics["num_env_steps"], metrics["num_episodes"]) == (3, 0)


def test_merged_means_are_weighted_by_what_each_buffer_sampled():
    buffers = [ReplayBuffer(4) for _ in range(3)]
    for buffer, ids in zip(buffers, ([0] * 8, [0, 1], []), strict=True):
        buffer.add({"x": np.ones(2)})
        buffer.count_sampled(ids)
    merged = merge_reports([buffer.report() for buffer in buffers])
    assert (merged["env_step_utilization"], merged["num_env_steps"]) == (3 / 10, 6)


def test_figures_cannot_be_merged_in_place_of_reports():
    with pytest.raises(UsageError, match=r"Merge the results of report\(\)"):
        merge_reports([ReplayBuffer(1).get_metrics()] * 2)


def test_added_minus_evicted_is_always_what_is_stored():
    generator = np.random.default_rng(0)
    buffer, kept, added = ReplayBuffer(5), [], 0
    for action in generator.integers(4, size=200):
        done = generator.random((generator.integers(12), 3)) < 0.3
        if action == 0:
            buffer.resize(generator.integers(1, 15))
        elif action == 1:
            other = ReplayBuffer(4)
            other.add({"done": done})
            buffer.absorb(other.state_dict())
            kept, added = kept + done.tolist()[-4:], added + done.size
        else:
            buffer.add({"done": done})
            kept, added = kept + done.tolist(), added + done.size
        kept = kept[-buffer.capacity :]
        metrics = buffer.get_metrics()
        assert metrics["num_env_steps_added_lifetime"] == added
        for name, stored in (("num_env_steps", np.size(kept)), ("num_episodes", np.sum(kept))):
            net = metrics[f"{name}_added_lifetime"] - metrics[f"{name}_evicted_lifetime"]
            assert metrics[name] == net == stored


def test_absorbed_rows_keep_their_priorities():
    merged = ReplayBuffer(4, prioritized=True, alpha=1)
    for priority in (1, 3):
        part = ReplayBuffer(1, prioritized=True)
        part.add({"x": np.array([priority])}, [priority])
        merged.absorb(part.state_dict())
    assert sorted(merged.sample(4)["x"]) == [1, 3, 3, 3]


JOB = """
import json, pickle, sys
from pathlib import Path
import numpy as np
from mpi4py.MPI import COMM_WORLD as comm
from ppo_mpi.buffers import ReplayBuffer

folder, iterations = Path(sys.argv[1]), int(sys.argv[2])
buffer = ReplayBuffer(1000 // comm.size, seed=comm.rank)
for path in sorted(folder.glob("*.state"))[comm.rank :: comm.size]:
    buffer.absorb(pickle.loads(path.read_bytes()))
readings = [buffer.get_metrics(comm)]
for iteration in range(iterations):
    buffer.add({"done": np.arange(10) == 9})
    if iteration % 7 == 0:
        readings += [buffer.get_metrics(comm) for _ in range(2)]
readings.append(buffer.get_metrics(comm))
(folder / f"{comm.rank}.state").write_bytes(pickle.dumps(buffer.state_dict()))
assert all(theirs == readings for theirs in comm.allgather(readings))
if comm.rank == 0:
    print(json.dumps(readings))
"""


def test_lifetime_totals_are_exact_on_four_ranks_and_after_a_resume_on_two(tmp_path):
    def run(ranks, iterations):
        done = python("-m", "mpi4py", "-c", JOB, tmp_path, iterations, ranks=ranks)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    before, after = run(4, 100), run(2, 5)
    totals = [r["num_env_steps_added_lifetime"] for r in (before[-1], after[0], after[-1])]
    assert totals == [4000, 4000, 4100]
    assert (after[0]["num_env_steps"], after[0]["num_episodes_added_lifetime"]) == (1000, 400)
    assert sum(reading["num_env_steps_added"] for reading in before + after) == 4100
    for reading in before + after:
        net = reading["num_env_steps_added_lifetime"] - reading["num_env_steps_evicted_lifetime"]
        assert net == reading["num_env_steps"]
