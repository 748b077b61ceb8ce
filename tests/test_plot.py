from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from ppo_mpi import Trainer, UsageError, plot
from ppo_mpi.plot import draw
from ppo_mpi.tools.curves import Curve, band_of, group_runs, read_run, read_runs
from tests.support.logs import returns, written
from tests.support.runs import rows, tiny


def drawn(figure, name):
    return figure.findobj(lambda artist: artist.get_gid() == name)


def labels(*folders, **settings):
    return [group.label for group in group_runs([read_run(f) for f in folders], **settings)]


def test_a_runs_figures_resizes_and_resumes_are_drawn_where_they_happened():
    trainer = tiny("a", eval_every=256, eval_episodes=1)
    for epoch, _ in trainer.fitter():
        if epoch == 3:  # inside the second iteration, which began at step 128
            trainer.set_params(batch_size=64)
        if epoch == 5:
            trainer.set_params(lr=1e-3)
    Trainer(resume="a", total_steps=768, quiet=True).fit()
    figure, metrics = draw(group_runs([read_run(Path("a"))])), rows("a", "metrics")
    for name in "episode_return", "eval_return", "batch_size", "noise_scale", "steps_per_second":
        logged = [[row["env_steps"], row[name]] for row in metrics if row[name] is not None]
        assert logged
        assert drawn(figure, name)[0].get_xydata().tolist() == logged
    losses = np.reshape([row["loss_value"] for row in rows("a", "epochs")], (6, 2)).mean(1)
    assert drawn(figure, "loss_value")[0].get_ydata() == pytest.approx(losses)
    assert [[s[0, 0] for s in lines.get_segments()] for lines in drawn(figure, "resize")] == [
        [128]
    ] * 6
    assert [list(marks.get_xdata()) for marks in drawn(figure, "resume")] == [[512]] * 6


def test_columns_that_a_plus_joins_share_a_panel_unless_the_plus_is_in_a_name():
    figures = {"episode_return": 5, "eval_return": 3, "a+b": 1}
    run = written("a", "seed = 1", metrics=[{"iteration": 1, "env_steps": 10} | figures])
    figure = draw(group_runs([read_run(run)]), columns=["episode_return+eval_return", "a+b"])
    lines = [drawn(figure, name)[0] for name in figures]
    assert [(figure.axes.index(line.axes), *line.get_ydata()) for line in lines] == [
        (0, 5),
        (0, 3),
        (1, 1),
    ]
    assert lines[0].get_linestyle() != lines[1].get_linestyle()
    with pytest.raises(UsageError, match="No run has logged 'eval_retur'"):
        plot.main(["a", "--columns", "episode_return+eval_retur", "--out", "a.png"])


def test_seeds_with_other_held_out_tasks_are_not_pooled(capsys):
    for seed in 1, 2:
        written(f"s{seed}", f"seed = {seed}\neval_env = 'E-v{seed}'", metrics=returns(0, 10))
    plot.main(["s1", "s2", "--out", "a.svg"])
    assert capsys.readouterr().out == "Wrote a.svg: s1; s2\n"


def test_seeds_become_a_band_of_their_mean_and_range():
    first = written("a", "seed = 1", metrics=returns(0, 10, 20))
    second = written("b", "seed = 2\nquiet = true", metrics=returns(4, 30))
    figure = draw(group_runs([read_run(first), read_run(second)]))
    (line,) = drawn(figure, "episode_return")
    assert line.get_xydata().tolist() == [[10, 2], [20, 20], [30, 20]]
    corners = {tuple(point) for point in line.axes.collections[0].get_paths()[0].vertices}
    assert corners == {(10, 0), (10, 4), (20, 10), (20, 30), (30, 20)}


def test_an_interval_is_students_t_over_the_seeds_that_reach_a_step():
    curves = [Curve(np.array([1.0, 2][: len(v)]), np.array(v)) for v in ([1, 5], [2], [6])]
    band = band_of(curves, interval=True)
    assert (band.low[0], band.high[0]) == pytest.approx((-3.5724, 9.5724), abs=1e-3)  # from SciPy
    assert band.mean[1] == 5
    assert np.isnan(band.low[1])


def test_chosen_columns_of_either_log_get_a_panel_each():
    for seed in 1, 2:
        epochs = [{"iteration": 1, "approx_kl": seed}, {"iteration": 1, "approx_kl": 0}]
        written(f"s/{seed}", f"seed = {seed}", metrics=returns(seed), epochs=epochs)
    plot.main(["s", "--columns", "approx_kl,episode_return", "--interval", "--out", "a.svg"])
    texts = {node.text for node in ElementTree.parse("a.svg").iterfind(".//{*}text")}
    assert texts >= {"approx_kl", "episode_return", "95% interval of the mean"}
    assert "Entropy" not in texts
    figure = draw(group_runs(read_runs([Path("s")])), columns=["approx_kl"])
    assert drawn(figure, "approx_kl")[0].get_xydata().tolist() == [[10, 0.75]]


def test_options_that_follow_from_the_given_ones_do_not_name_a_group():
    for env, gamma in ("A-v0", 0.9), ("B-v0", 0.8):
        for seed in 1, 2:
            run = written(f"{env}/{seed}", f"env = '{env}'\ngamma = {gamma}\nseed = {seed}")
            (run / "given.json").write_text('{"env": "", "seed": 0}')
    assert [group.name for group in group_runs(read_runs([Path()]))] == ["env=A-v0", "env=B-v0"]


def test_groups_are_named_by_the_options_that_tell_them_apart():
    folders = [written(f"{lr}/{s}", f"seed = {s}\nlr = {lr}") for lr in (0.1, 0.2) for s in (1, 2)]
    assert labels(*folders) == ["lr=0.1 (2 seeds)", "lr=0.2 (2 seeds)"]
    assert labels(*folders, separate=True)[0] == "0.1/1 (nothing logged yet)"


def test_runs_that_were_resized_by_hand_are_not_mixed_with_their_twins():
    change = [{"epoch": 3, "source": "control", "values": {"batch_size": 64}}]
    fixed = [written(f"fixed{s}", f"seed = {s}") for s in (1, 2)]
    resized = [written(f"resized{s}", f"seed = {s}", changes=change) for s in (1, 2)]
    assert labels(*fixed, *resized) == ["fixed1, … (2 seeds)", "resized1, … (2 seeds)"]


def test_a_long_curve_is_thinned_to_means_but_sizes_are_not():
    steps = np.arange(30_000.0)
    band = band_of([Curve(steps, steps % 2)])
    assert len(band.steps) == 300
    assert band.mean == pytest.approx(0.5, abs=0.01)
    assert set(band_of([Curve(steps, 64 + 64 * (steps > 777))], stepwise=True).mean) == {64, 128}


def test_torn_and_odd_rows_are_left_out():
    epochs = [
        {"iteration": 1, "entropy": 1},
        {"iteration": 1, "entropy": 9, "phase": "auxiliary"},
        {"iteration": 9, "entropy": 9},
    ]
    run = written("a", metrics=[*returns(1, None, "x", float("nan"), 5), [], {}], epochs=epochs)
    with (run / "metrics.jsonl").open("ab") as log:
        log.write(b'\0\0\xff\n{"iteration": 9, "env_steps": 90, "episode_return": 1')
    (run / "summary.json").write_text('{"resumes": [')
    curves = read_run(run).curves
    np.testing.assert_equal(curves["episode_return"], Curve([10, 50], [1, 5]))
    np.testing.assert_equal(curves["entropy"], Curve([10], [1]))


def test_a_live_run_is_drawn_from_its_first_epoch_on(capsys):
    for epoch, _ in tiny("a").fitter():
        if epoch in (1, 5):
            assert plot.main(["a", "--out", f"pictures/{epoch}.png"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Wrote pictures/1.png: a (nothing logged yet)",
        "Wrote pictures/5.png: a",
    ]
    empty, filled = (np.array(Image.open(f"pictures/{epoch}.png")) for epoch in (1, 5))
    blue = [(picture[..., :3] == (31, 119, 180)).all(-1).sum() for picture in (empty, filled)]
    assert blue[1] > 10 * blue[0]


def test_names_stay_text_in_labels(capsys):
    names = ["_hidden", r"$\frac{$ 5% <b>&", "tab\there\x1b[2J", "実験"]
    folders = [str(written(name, metrics=returns(1, 2))) for name in names]
    plot.main([*folders, "--out", "a.svg", "--title", "$x^$ <script>"])
    texts = {node.text for node in ElementTree.parse("a.svg").iterfind(".//{*}text")}
    assert texts >= {*names[:2], r"tab\there\x1b[2J", "実験", "$x^$ <script>"}
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent --out a.png", "no run in absent"),
        ("a --out a/metrics.jsonl", r"must end in \.png or \.svg or \.pdf"),
        ("a --out a/config.toml/b.png", "Cannot write"),
        ("a", "--out"),
        ("a --out a.png --columns absent", "No run has logged 'absent'"),
    ],
)
def test_bad_input_is_refused_by_name(words, message):
    written("a")
    with pytest.raises(UsageError, match=message):
        plot.main(words.split())
