"""The example notebook, in a real Jupyter kernel that is interrupted as its stop button does."""

import json
import os
from ast import literal_eval
from pathlib import Path

from jupyter_client.manager import KernelManager

from tests.support.jobs import OPEN_MPI, ROOT, TIMEOUT
from tests.support.runs import rows, summary


def run_cell(manager, client, source, interrupt=False):
    """What it printed, and its result by media type."""
    printed, result = [], {}

    def hear(message):
        nonlocal interrupt
        printed.append(message["content"].get("text", ""))
        result.update(message["content"].get("data", {}))
        if interrupt and "steps/s" in printed[-1]:
            interrupt = False
            manager.interrupt_kernel()

    reply = client.execute_interactive(source, output_hook=hear, timeout=TIMEOUT)["content"]
    assert reply["status"] == "ok", "\n".join([*printed, *reply.get("traceback", [])])
    return "".join(printed), result


def test_the_notebook_trains_resizes_is_interrupted_resumes_and_plots(tmp_path):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    define, train, go_on, resume, plot = ("".join(c["source"]) for c in cells if "outputs" in c)
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=os.environ | OPEN_MPI | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT)
        for _ in range(2):
            run_cell(manager, client, define)
            printed, _ = run_cell(manager, client, train)
            assert "\r" in printed  # the progress bar
        _, result = run_cell(manager, client, go_on, interrupt=True)
        assert literal_eval(result["text/plain"]) == ("stopped", "SIGINT")
        stopped_at = summary("runs/corridor")["env_steps"]
        status, score = literal_eval(run_cell(manager, client, resume)[1]["text/plain"])
        assert "image/png" in run_cell(manager, client, plot)[1]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    run = Path("runs/corridor")
    assert (status, summary(run)["ranks"], len(summary(run)["resumes"])) == ("finished", 2, 3)
    assert summary(run)["resumes"][-1]["env_steps"] == stopped_at
    assert score > -1.2  # the best is -0.8, and chance -3.4
    sizes = [row["batch_size"] for row in rows(run, "epochs")]
    assert sizes == sorted(sizes)
    assert set(sizes) == {64, 256}
