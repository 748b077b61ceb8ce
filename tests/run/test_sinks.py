import csv
from pathlib import Path

import pytest

from ppo_mpi import Trainer, UsageError
from tests.support.runs import rows, summary, tiny


class Notebook:
    def __init__(self):
        self.made, self.rows, self.closed = [], {"epoch": [], "metrics": []}, 0

    def factory(self, folder, options):
        self.made.append((folder, options))
        return self

    def write(self, kind, row):
        self.rows[kind].append(dict(row))
        row.clear()  # which must not reach the run, or the next sink

    def close(self):
        self.closed += 1


def test_each_sink_gets_the_options_and_every_row_and_is_closed():
    notebooks = Notebook(), Notebook()
    tiny("a", seed=7, sinks=[notebook.factory for notebook in notebooks]).fit()
    for notebook in notebooks:
        ((folder, options),) = notebook.made
        assert (folder, options["seed"], notebook.closed) == (Path("a").absolute(), 7, 1)
        assert notebook.rows == {"epoch": rows("a", "epochs"), "metrics": rows("a", "metrics")}


def test_a_sink_that_fails_is_dropped_with_one_warning(capsys):
    class Offline(Notebook):
        def write(self, kind, row):
            raise ConnectionError("no network")

        close = write

    sound = Notebook()
    assert tiny("a", sinks=[Offline().factory, sound.factory]).fit()["status"] == "finished"
    assert capsys.readouterr().err.count("The sink Offline failed") == 1
    assert len(sound.rows["metrics"]) == 4


def test_a_sink_that_cannot_start_does_not_cost_the_run(capsys):
    def offline(folder, options):
        raise ConnectionError("no network")

    tiny("a", sinks=[offline, lambda folder, options: None]).fit()
    warnings = capsys.readouterr().err
    assert "no network" in warnings
    assert "write and close" in warnings
    assert summary("a")["status"] == "finished"


def test_sinks_are_closed_when_the_run_fails():
    notebook = Notebook()
    with pytest.raises(ZeroDivisionError):
        tiny("a", sinks=[notebook.factory]).fit(lambda *_: 1 / 0)
    assert notebook.closed == 1


@pytest.mark.parametrize(
    ("sink", "message"), [("absent:Sink", "cannot be imported"), (Notebook, r"\(folder, options\)")]
)
def test_a_factory_that_cannot_work_is_refused_before_a_folder_is_made(sink, message):
    with pytest.raises(UsageError, match=message):
        tiny("a", sinks=[sink]).fit()
    assert not Path("a").exists()


def test_the_example_sink_goes_on_after_a_resume():
    tiny("a", total_steps=256, sinks=["examples.sink:CsvSink"]).fit()
    Trainer(resume="a", total_steps=512, quiet=True).fit()
    table = csv.DictReader(Path("a/progress.csv").read_text().splitlines())
    assert [int(line["env_steps"]) for line in table] == [128, 256, 384, 512]


@pytest.mark.mpi(min_size=3, max_size=3)
def test_only_rank_0_makes_a_sink(comm, shared_path):
    notebook = Notebook()
    tiny(shared_path / "a", comm=comm, total_steps=128, sinks=[notebook.factory]).fit()
    assert comm.allgather(len(notebook.made)) == [1] + [0] * (comm.size - 1)
