"""Run folders whose logs are written by hand."""

import json
from pathlib import Path


def written(name, config="", summary=None, **logs):
    """A run folder with these rows in its logs."""
    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(
        config if "env" in config else f'env = "CartPole-v1"\n{config}'
    )
    (folder / "summary.json").write_text(json.dumps(summary or {}))
    for log, lines in logs.items():
        (folder / f"{log}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def returns(*values):
    return [
        {"iteration": i, "env_steps": 10 * i, "episode_return": value}
        for i, value in enumerate(values, 1)
    ]
