import csv
import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError, compare, sweep
from ppo_mpi.config.options import Config
from ppo_mpi.run.fingerprint import fingerprint
from ppo_mpi.tools.interval import interquartile_interval, mean_interval
from tests.support.logs import returns, written
from tests.support.runs import summary, tiny, tiny_flags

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
    # From SciPy 1.17: trim_mean at 0.25, mannwhitneyu, t.interval, and trimmed ttest_ind.
    assert (first["mean"], first["iqm"]) == pytest.approx((264.175, 268.75))
    assert first["interval"] == pytest.approx([177.09, 351.26], abs=0.01)
    assert first["iqm_interval"] == pytest.approx([209.23, 328.27], abs=0.01)
    assert first["beats"] == [None, pytest.approx(44 / 70)]
    assert second["beats"] == [pytest.approx(26 / 70), None]


def test_real_runs_are_scored_by_their_last_row(compared):
    for seed in 1, 2:
        tiny(f"s/{seed}", seed=seed, tensorboard=seed == 1).fit()
    (setting,), warnings = compared("s", "s/1", "--json")
    assert setting["scores"] == [summary(f"s/{seed}")["episode_return"] for seed in (1, 2)]
    assert warnings == ""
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


def test_seeds_that_were_changed_differently_as_they_ran_are_pooled_only_on_request(compared):
    change = [{"epoch": 3, "source": "control", "values": {"lr": 1}}]
    written("s/1", "seed = 1", metrics=returns(1))
    written("s/2", "seed = 2", metrics=returns(1), changes=change)
    settings, warnings = compared("s", "--json")
    assert [setting["seeds"] for setting in settings] == [[1], [2]]
    assert "differ in what was changed as they ran" in warnings
    assert compared("s", "--json", "--by-options")[0][0]["seeds"] == [1, 2]


def test_arguments_that_differ_get_columns_and_keep_runs_apart_but_their_spelling_does_not(
    compared,
):
    hooks = ["m:f(eps=0.1, k='a')", "m:f( k='a',eps=0.10 )", "m:f(eps=0.2, k='a')", "m:f(k='a')"]
    for seed, hook in enumerate([*hooks, hooks[0]]):
        config = f'env = "A-v0"\nseed = {seed}\npolicy_loss = "{hook}"\nenv_kwargs = {{m = 1}}\n'
        written(f"s/{seed}", config + "eval_env_kwargs.g = 9" * (seed == 4), metrics=returns(seed))
    settings = compared("s", "--json")[0]
    assert [setting["seeds"] for setting in settings] == [[0, 1], [2], [3], [4]]
    assert settings[0]["name"] == "policy_loss.eps=0.1, eval_env_kwargs.g=default"
    assert settings[1]["arguments"] == {
        "env_kwargs.m": 1,
        "policy_loss.eps": 0.2,
        "policy_loss.k": "a",
    }
    head = ["setting", "policy_loss.eps", "eval_env_kwargs.g", "seeds"]
    assert compared("s")[0][0].split()[1:5] == head
    table = list(csv.DictReader(compared("s", "--format", "csv")[0]))
    assert [row["policy_loss.eps"] for row in table] == ["0.1", "0.2", "", "0.1"]
    assert [row["eval_env_kwargs.g"] for row in table] == ["", "", "", "9"]


@pytest.mark.parametrize(
    ("hook", "pools"), [("extra_loss", [[0, 1]]), ("extra_reward", [[0], [1]])]
)
def test_info_keys_keep_runs_apart_only_where_a_hook_gets_them(compared, hook, pools):
    for seed, key in enumerate("ab"):
        config = f'seed = {seed}\n{hook} = "m:f"\ninfo_keys = ["{key}"]'
        written(f"s/{seed}", config, metrics=returns(seed))
    assert [setting["seeds"] for setting in compared("s", "--json")[0]] == pools


def test_each_format_holds_the_same_figures(compared):
    seeds("s/a", "ent_coef = 0.1", [1, 3])
    seeds("s/b", "ent_coef = 0.2", [2, 4])
    figures = "2 20 2.000 -10.706 to 14.706 2.000 -10.706 to 14.706 0.25"  # t is 12.706
    assert " ".join(compared("s")[0][1].split()) == f"1 ent_coef=0.1 {figures}"
    markdown = compared("s", "--format", "markdown")[0]
    assert " ".join(markdown[2].replace("|", "").split()) == rf"1 ent\_coef=0.1 {figures}"
    assert {line.count("|") for line in markdown} == {11}
    latex = compared("s", "--format", "latex")[0]
    assert " ".join(latex[4].replace("&", "").split()) == rf"1 ent\_coef=0.1 {figures} \\"
    assert (latex[0], latex[4].count("&")) == (r"\begin{tabular}{rlrrrrrrrr}", 9)
    row = next(csv.DictReader(compared("s", "--format", "csv")[0]))
    found = [float(row[k]) for k in ("ent_coef", "mean", "high", "beats_2", "failed")]
    assert found == pytest.approx([0.1, 2, 14.706, 0.25, 0], abs=1e-3)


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


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 12])
@pytest.mark.parametrize("interval", [mean_interval, interquartile_interval])
def test_an_interval_holds_the_true_mean_of_few_seeds(interval, count):
    found = np.array([interval(row) for row in np.random.default_rng(0).normal(size=(1500, count))])
    assert 0.91 < np.mean((found[:, 0] < 0) & (found[:, 1] > 0)) < 0.97


def test_failed_seeds_show_in_every_format_even_if_all_failed_or_none_started(compared):
    for seed, status in enumerate(["finished"] * 3 + ["failed", "running"]):
        written(f"s/a{seed}", f"seed = {seed}", {"status": status}, metrics=returns(seed))
    written("s/b", "lr = 1", {"status": "failed"}, metrics=returns(9))
    some, none = compared("s", "--json")[0]
    assert (some["scores"], some["failed"]) == ([0, 1, 2], [3, 4])
    assert (none["mean"], none["failed"], none["left_out"][0]["run"]) == (None, [0], "s/b")
    for kind in "table", "markdown", "latex":
        assert "1 failed, 1 killed" in "".join(compared("s", "--format", kind)[0])
    assert [row["failed"] for row in csv.DictReader(compared("s", "--format", "csv")[0])] == [
        "2",
        "1",
    ]


def test_a_seed_of_a_sweep_that_left_no_run_is_a_failure_of_its_setting(compared, capsys):
    tiny("s/seed=1", seed=1).fit()
    Path("s/seed=2/control").mkdir(parents=True)  # so the run is refused its folder
    assert sweep.main(["--seeds", "1", "2", "--out", "s", *tiny_flags()]) == 1
    (setting,) = compared("s", "--json")[0]
    assert (setting["seeds"], setting["failed"]) == ([1], [2])


class Scaled(gym.RewardWrapper):
    def __init__(self, scale=1.0):
        super().__init__(gym.make("CartPole-v1"))
        self.set_scale(scale)

    def set_scale(self, scale):
        self.scale = float(np.sum(scale))

    def reward(self, reward):
        return self.scale * reward


def trained(out, seed, callback=None, **options):
    sizes = {"num_envs": 2, "rollout_steps": 32, "total_steps": 128, "check_env": "never"}
    tiny(out, seed=seed, tensorboard=False, **sizes | options).fit(callback)


def with_a_call(out, seed, k):
    trained(out, seed, lambda t, _, step: step == 1 and t.call_envs("set_scale", k), env=Scaled)


def with_seeds_that_are_fixed_or_follow(out, seed, k):
    trained(out, seed, env=lambda own_seed=seed, map_seed=k: Scaled(map_seed))


def with_a_file(out, seed, k):
    Path("scale.txt").write_text(str(k))
    trained(out, seed, env=lambda path: Scaled(np.loadtxt(path)), env_kwargs={"path": "scale.txt"})


def with_a_file_for_a_hook(out, seed, k):
    Path("data").write_text(str(k))
    trained(out, seed, extra_reward="tests.support.bonuses:constant(note='data')")


def with_a_resume(out, seed, k):
    trained(out, seed, total_steps=64)
    Trainer(resume=out, total_steps=128, batch_schedule=f"0:{8 * k}").fit()


def with_a_live_change(out, seed, k):
    trained(out, seed, lambda t, *_: t.set_params(clip=k / 10))


@pytest.mark.parametrize(
    ("train", "is_one_task"),
    [
        (lambda out, seed, k: trained(out, seed, env=partial(Scaled, scale=k)), False),
        (lambda out, seed, k: trained(out, seed, env=lambda: Scaled(k)), False),
        (lambda o, s, k: trained(o, s, env=Scaled, env_kwargs={"scale": np.full(2, k)}), False),
        (with_a_call, False),
        (with_a_file, False),
        (with_a_file_for_a_hook, True),
        (with_seeds_that_are_fixed_or_follow, False),
        (with_a_resume, True),
        (with_a_live_change, True),
    ],
)
def test_only_runs_that_are_alike_in_all_that_shaped_them_are_pooled(train, is_one_task, compared):
    for seed, k in enumerate([1, 1, 2, 2]):
        train(f"s/{seed}", seed, k)
    settings = compared("s", "--json")[0]
    assert [setting["seeds"] for setting in settings] == [[0, 1], [2, 3]]
    assert (settings[0]["beats"][1] is not None) == is_one_task


def test_runs_that_were_stopped_extended_or_watched_are_still_seeds_of_one_setting(compared):
    seen = []
    trained("s/0", 0, env=Scaled)
    trained("s/1", 1, lambda trainer, *_: seen.append(trainer.stop()), env=Scaled)
    trained("s/2", 2, env=Scaled, total_steps=64, snapshots=False, check_env="auto")
    for run in "s/1", "s/2":
        Trainer(resume=run, total_steps=128, keep_checkpoints=4).fit()
    assert [setting["seeds"] for setting in compared("s", "--json")[0]] == [[0, 1, 2]]


def test_runs_with_other_rewards_or_with_objects_of_an_older_version_beat_no_one(compared):
    for name, option in ("a", 'reward = "m:f"'), ("b", 'reward = "m:g"'):
        seeds(f"text/{name}", f'lm = "m"\n{option}', [1, 2])
    assert [setting["beats"] for setting in compared("text", "--json")[0]] == [[None, None]] * 2
    seeds("old", 'env = "<python <lambda>>"', [1, 2])
    assert [setting["beats"] for setting in compared("old", "--json")[0]] == [[None, None]] * 2


def of(source, **variables):
    exec(source, variables := variables | {"__name__": "__main__"})
    return fingerprint(variables["f"], Config())


def test_a_fingerprint_follows_what_the_code_reads_and_nothing_else():
    reads = "def f(): return helper()\ndef helper(): return args.g * table['k']"
    first = of(reads, args=Namespace(g=1, out="a"), table={"k": 1, "out": "a"})
    assert first == of(f"\n\n{reads}", args=Namespace(g=1, out="b"), table={"k": 1, "out": "b"})
    assert first != of(reads, args=Namespace(g=2, out="a"), table={"k": 1})
    assert first != of(reads, args=Namespace(g=1, out="a"), table={"k": 2})
    logs = "def f(): log.append(1); counts[0] += 1"
    assert of(logs, log=[], counts=[0]) == of(logs, log=[1], counts=[5])
    counts = "def f(): c['n'] += c['k']"
    assert (
        of(counts, c={"n": 0, "k": 1}) == of(counts, c={"n": 5, "k": 1}) != of(counts, c={"k": 2})
    )
    fills = "def f(): c['n'] = 1; return dict(**c)"
    assert of(fills, c={"k": 1}) != of(fills, c={"k": 2})
    sources = ["f = lambda x: x + 1", "f = lambda x: x - 1", "f = lambda x, k=2: x + k"]
    sources += ["f = lambda x, k=3: x + k", "class f: g = 1", "class f: g = 2"]
    sources += [f"import functools\n@functools.cache\ndef f(): return {n}" for n in (1, 2)]
    assert len({of(source) for source in sources * 2}) == len(sources)
    assert of("def f(): 'One.'; return 1") == of("def f(): 'Two.'; return 1")
    counted = "class f:\n n = made\n def __init__(self): f.n += 1"
    assert of(counted, made=1) == of(counted, made=8)
    whole = "f = lambda: dict(args)"
    assert of(whole, args={"g": 1, "out": "a"}) == of(whole, args={"g": 1, "out": "b"})


def test_a_fingerprint_of_a_cycle_does_not_depend_on_the_order_of_names():
    source = "def a(): return b\ndef b(): return a\nf = {k: globals()[k] for k in order}"
    assert of(source, order="ab") == of(source, order="ba")


def test_a_fingerprint_reads_a_bounded_part_of_large_data_and_all_of_a_given_network():
    import torch

    huge = [np.broadcast_to(float(k), 10**13) for k in (1, 1, 2)]
    rows = [[{"answer": k}] * 10**6 for k in (1, 1, 2)]
    weights = [torch.full((2,), float(k), requires_grad=True) for k in (1, 1, 2)]
    for values in huge, rows, weights:
        first, same, other = (of("f = lambda: data", data=data) for data in values)
        assert first == same != other
