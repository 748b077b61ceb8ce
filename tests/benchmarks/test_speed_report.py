import pytest

from benchmarks.speed.comparisons import BARE, REJAX, SB3, Duration, Ours, Peer, Ratio
from benchmarks.speed.measurement import BenchError, Measurement, Spread, steady_state
from benchmarks.speed.report import judge, markdown
from benchmarks.speed.rounds import Results
from benchmarks.speed.workloads import NARROW

OURS = Ours(NARROW, ranks=2)


def timed(rate, env_steps=1024, grad_steps=16, whole=1.0):
    return Measurement(env_steps, grad_steps, env_steps / rate, 1.0, whole_seconds=whole)


def compare(ours, theirs, target=10, peer=SB3):
    ratio = Ratio("narrow", OURS, Peer(NARROW, peer), target)
    results = Results([ratio], {OURS: ours, ratio.baseline: theirs})
    return judge(ratio, results), markdown(results)


def test_the_steady_rate_leaves_out_the_first_iteration():
    rows = [
        {"env_steps": 100, "grad_steps": 4, "seconds": 9.0, "time_env": 8.0},
        {"env_steps": 200, "grad_steps": 8, "seconds": 10.0, "time_env": 0.25},
        {"env_steps": 300, "grad_steps": 12, "seconds": 13.0, "time_env": 0.5},
    ]
    m = steady_state(rows, 2.0, {})
    assert (m.rate, m.grad_steps, m.phase_seconds) == (50, 8, {"env": 0.75})
    with pytest.raises(BenchError, match="at least 2 iterations"):
        steady_state(rows[:1], 2.0, {})


@pytest.mark.parametrize(("target", "outcome"), [(8, "met"), (8.1, "missed"), (None, "")])
def test_a_ratio_is_of_medians_and_its_range_is_of_single_rounds(target, outcome):
    verdict, text = compare([*map(timed, (64, 32, 256))], [*map(timed, (4, 8, 16))], target)
    assert (verdict.figure, verdict.outcome) == (Spread(8, 4, 16), outcome)
    assert "8.00×" in text


def test_runs_of_different_length_compare_when_their_work_per_env_step_is_equal():
    verdict, _ = compare([timed(64, env_steps=10_240, grad_steps=160)], [timed(4)])
    assert verdict.figure.median == 16


def test_no_ratio_is_printed_when_one_round_skipped_a_gradient_step():
    verdict, text = compare([timed(64), timed(64, grad_steps=15)], [timed(4), timed(4)])
    assert verdict.figure is None
    assert "refused: gradient steps per env step differ: 15/1024 and 1/64" in text
    assert "16.00" not in text


@pytest.mark.parametrize(
    ("vector", "peer", "kinds"),
    [
        ("compiled", REJAX, "compiled"),
        ("sync", SB3, "Python"),
        ("compiled", SB3, "unlike: compiled / Python"),
        ("sync", REJAX, "unlike: Python / compiled"),
    ],
)
def test_a_ratio_says_whether_it_compares_like_with_like(vector, peer, kinds):
    ours = Measurement(1024, 16, 1.0, 1.0, setting={"vector": vector})
    assert f"| {kinds} " in compare([ours], [timed(4)], peer=peer)[1].splitlines()[2]


def test_bare_environments_need_no_gradient_steps():
    verdict, _ = compare([timed(32)], [timed(64, grad_steps=0)], target=0.6, peer=BARE)
    assert (verdict.figure.median, verdict.outcome) == (0.5, "missed")


def test_a_duration_is_of_whole_commands_and_its_target_is_an_upper_limit():
    crowded = Ours(NARROW, ranks=8)
    seconds = {crowded: (6.0, 9.0, 5.0), OURS: (2.0, 2.0, 2.5)}
    results = Results([], {run: [timed(1, whole=s) for s in own] for run, own in seconds.items()})
    verdict = judge(Duration("crowded", crowded, OURS, 3), results)
    assert (verdict.figure, verdict.outcome) == (Spread(3, 2, 4.5), "met")
    assert judge(Duration("crowded", crowded, OURS, 2.9), results).outcome == "missed"


def test_a_failed_run_gives_no_figure():
    ratio = Ratio("scaling", OURS, Ours(NARROW, 1), 3)
    results = Results([ratio], {run: [timed(1)] for run in ratio.runs})
    results.fail(OURS, BenchError("status 1"))
    assert judge(ratio, results).figure is None
    assert "ppo_mpi, 2 ranks failed" in markdown(results)
