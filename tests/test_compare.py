import csv
import json

import pytest

from ppo_mpi import UsageError, compare
from tests.support.logs import returns, written
from tests.support.runs import summary, tiny

FIRST = [212.0, 305.5, 180.25, 499.0, 261.0, 20.0, 330.0, 287.5, 241.0, 305.5]
SECOND = [150, 305.5, 95, 210, 260, 188, 402]


@pytest.fixture
def compared(capsys):
    def run(*words):
        assert compare.main(words) == 0
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out.splitlines(), err

    return run


def seeds(folder, config, scores):
    for seed, score in enumerate(scores):
        written(f"{folder}/{seed}", f"{config}\nseed = {seed}", metrics=returns(0, score))


def test_the_statistics_are_those_of_scipy(compared):
    seeds("s/a", "lr = 0.1", FIRST)
    seeds("s/b", "lr = 0.2", SECOND)
    (first, second), warnings = compared("s", "--json")
    assert (first["options"]["lr"], first["seeds"], warnings) == (0.1, list(range(10)), "")
    # From SciPy 1.17: trim_mean at 0.25, mannwhitneyu, and 400,000 percentile bootstrap resamples.
    assert (first["mean"], first["iqm"]) == pytest.approx((264.175, 268.75))
    assert first["interval"] == pytest.approx([191.35, 335.45], abs=1.5)
    assert first["iqm_interval"] == pytest.approx([198.83, 331.08], abs=1.5)
    assert first["beats"] == [None, pytest.approx(44 / 70)]
    assert second["beats"] == [pytest.approx(26 / 70), None]


def test_real_runs_are_scored_by_their_last_row_and_few_seeds_are_named(compared):
    for seed in 1, 2:
        tiny(f"s/{seed}", seed=seed, tensorboard=seed == 1).fit()
    (setting,), warnings = compared("s", "s/1", "--json")
    assert setting["scores"] == [summary(f"s/{seed}")["episode_return"] for seed in (1, 2)]
    assert "Too few seeds" in warnings
    assert compared("s", "--column", "grad_steps", "--json")[0][0]["mean"] == 32


def test_an_unfinished_run_is_left_out_unless_all_are_scored_at_a_step_that_it_reached(compared):
    written("s/1", "seed = 1", {"status": "finished"}, metrics=returns(1, 2, 3, 4))
    written("s/2", "seed = 2", {"status": "failed"}, metrics=returns(5, 6))
    written("s/3", "seed = 3", {"status": "running"}, metrics=returns(7))
    (setting,), warnings = compared("s", "--json")
    assert (setting["scores"], setting["interval"]) == ([4], None)
    assert "s/2 is left out: it is failed" in warnings
    (setting,), warnings = compared("s", "--at", "2e1", "--json")
    assert setting["scores"] == [2, 6]
    assert "s/3 is left out: it has not reached step 20" in warnings


def test_runs_of_different_tasks_do_not_beat_each_other(compared):
    seeds("s/a", 'env = "A-v0"', [1, 2])
    seeds("s/b", 'env = "B-v0"', [3, 4])
    assert [setting["beats"] for setting in compared("s", "--json")[0]] == [[None, None]] * 2


def test_seeds_that_were_changed_differently_as_they_ran_are_named(compared):
    change = [{"epoch": 3, "source": "control", "values": {"lr": 1}}]
    written("s/1", "seed = 1", metrics=returns(1))
    written("s/2", "seed = 2", metrics=returns(1), changes=change)
    assert "not all changed alike" in compared("s")[1]


def test_each_format_holds_the_same_figures(compared):
    seeds("s/a", "ent_coef = 0.1", [1, 3])
    seeds("s/b", "ent_coef = 0.2", [2, 4])
    figures = "2 20 2.000 1.000 to 3.000 2.000 1.000 to 3.000 0.25"
    assert " ".join(compared("s")[0][1].split()) == f"1 ent_coef=0.1 {figures}"
    markdown = compared("s", "--format", "markdown")[0]
    assert " ".join(markdown[2].replace("|", "").split()) == rf"1 ent\_coef=0.1 {figures}"
    assert {line.count("|") for line in markdown} == {11}
    latex = compared("s", "--format", "latex")[0]
    assert " ".join(latex[4].replace("&", "").split()) == rf"1 ent\_coef=0.1 {figures} \\"
    assert (latex[0], latex[4].count("&")) == (r"\begin{tabular}{rlrrrrrrrr}", 9)
    row = next(csv.DictReader(compared("s", "--format", "csv")[0]))
    assert [row[k] for k in ("ent_coef", "mean", "high", "beats_2")] == [
        "0.1",
        "2.0",
        "3.0",
        "0.25",
    ]


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ("table", r"=a|<b>\n5%\x1b"),
        ("markdown", r"=a\|\<b\>\\n5%\\x1b"),
        ("latex", r"=a\textbar{}\textless{}b\textgreater{}\textbackslash{}n5\%\textbackslash{}x1b"),
        ("csv", r",'=a|<b>\n5%\x1b,"),
    ],
)
def test_a_runs_name_stays_text(compared, kind, shown):
    written("s/=a|<b>\n5%\x1b", metrics=returns(1))
    assert shown in "\n".join(compared("s", "--format", kind)[0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent", "no run in absent"),
        ("a --column episode_retrun", "Did you mean episode_return"),
        ("a --at soon", "--at='soon' is not a finite number"),
        ("a --at 1e6", "No run has a value of episode_return at step 1000000"),
        ("a --json --format csv", "not allowed with"),
    ],
)
def test_bad_input_is_refused_by_name(words, message):
    written("a", metrics=returns(1))
    with pytest.raises(UsageError, match=message):
        compare.main(words.split())


@pytest.mark.parametrize("kind", ["table", "markdown", "latex"])
def test_a_name_that_looks_like_a_number_is_not_read_as_one(compared, kind):
    written("s/1e-3", metrics=returns(1))
    assert " 1e-3 " in "\n".join(compared("s", "--format", kind)[0])
