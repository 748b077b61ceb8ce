"""examples/connect_four.py."""

import re
import runpy
import sys

import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env

from tests.support.jobs import ROOT

EXAMPLE = str(ROOT / "examples/connect_four.py")


def winning_columns(game, agent):
    """By PettingZoo's own rules. A draw counts too, but then no other move is left."""
    found, trial = set(), raw_env()
    for column in game._legal_moves():
        trial.reset()
        trial.board, trial.agent_selection = list(game.board), agent
        trial.step(column)
        found |= {column} if any(trial.terminations.values()) else set()
    return found


def test_the_scripted_player_wins_when_it_can_and_else_blocks_when_it_must():
    scripted, rng, game = runpy.run_path(EXAMPLE)["scripted"], np.random.default_rng(0), raw_env()
    cases = {"win": 0, "block": 0}
    for _ in range(10):
        game.reset()
        while not any(game.terminations.values()):
            mover = game.agent_selection
            (other,) = set(game.agents) - {mover}
            seen = game.observe(mover)
            wins, blocks = winning_columns(game, mover), winning_columns(game, other)
            move = scripted(seen, seen["action_mask"] == 1)
            assert move in (wins or blocks or game._legal_moves())
            cases["win" if wins else "block"] += bool(wins or blocks)
            game.step(rng.choice(game._legal_moves()))
    assert min(cases.values()) >= 10


def test_a_short_run_already_wins_from_both_seats(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "30000"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    first, second = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert min(first, second) >= 0.1  # four untrained policies won 0 to 5% from a seat
