"""Check the run that examples/generalisation.py leaves, without training it again."""

import runpy
import tomllib
from xml.etree import ElementTree

import pytest

from ppo_mpi import load_policy
from ppo_mpi.tasks.gym.group import Seeds
from tests.support.jobs import ROOT
from tests.support.runs import rows


def check_generalisation(run):
    road = runpy.run_path(str(ROOT / "examples/generalisation.py"))["Road"]
    options = tomllib.loads((run / "config.toml").read_text())
    train, test = (road(**options[name]) for name in ("env_kwargs", "eval_env_kwargs"))
    seen = {train.reset(seed=seed)[0].tobytes() for seed in range(200)}
    assert len(seen) == options["env_kwargs"]["num_levels"]

    policy, total = load_policy(run, best=True), 0.0
    for episode in range(options["eval_episodes"]):
        obs, _ = test.reset(seed=Seeds(options["seed"], "evaluation").of(episode))
        assert obs.tobytes() not in seen
        ended = False
        while not ended:
            obs, reward, ended, *_ = test.step(policy.predict(obs))
            total += reward
    scores = [row["eval_return"] for row in rows(run, "metrics") if row["eval_return"]]
    assert total / options["eval_episodes"] == pytest.approx(max(scores))

    panels = ElementTree.parse(run / "returns.svg").findall(".//*[@id='axes_1']")
    assert {"episode_return", "eval_return"} <= {part.get("id") for part in panels[0].iter()}
