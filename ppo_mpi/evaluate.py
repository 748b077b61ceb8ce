"""Score a run's policy on fresh episodes. Under mpirun, the ranks share the episodes."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ppo_mpi.base.messages import inert
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.parallel.process import launcher_rank, start_without_thread_pools


def main(words: Sequence[str]) -> int:
    parser = Parser("evaluate", __doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="RUN", help="a run folder or a policy file")
    add("--episodes", type=int, metavar="N", help="how many (default: 20; for text, all prompts)")
    add("--best", action="store_true", help="the run's best policy, not its latest")
    add("--seed", type=int, default=0, metavar="N", help="picks the episodes (default: 0)")
    add("--stochastic", action="store_true", help="sample actions, as in training")
    add("--max-steps", type=int, metavar="N", help="cut an episode off here (default: 108000)")
    add("--video", type=Path, metavar="FILE", help="record the first episode, as .mp4 or .gif")
    add("--json", action="store_true", help="print one JSON object")
    add("--env", help="an id or module:factory, in place of the run's")
    add("--env-kwargs", metavar="JSON", help="laid over the run's")
    add("--training-env", action="store_true", help="the task that it trained on, not its eval_env")
    add("--wrappers", nargs="*", metavar="TEXT", help="in place of the run's")
    add("--env-restarts", type=int, default=0, metavar="N", help="as in training (default: 0)")
    add("--no-calls", dest="calls", action="store_false", help="without training's call_envs")
    add("--model", help="module:factory, if the run's cannot be imported by name")
    add("--opponent", metavar="WHO", help="for a game's other seats: random, RUN or module:name")
    add("--prompts", metavar="FILE", help="for a text run, in place of its eval_prompts")
    add("--reward", nargs="+", metavar="TEXT", help="for a text run, in place of its own")
    add("--start", action="store_true", help="for a text run, the model that it started from")
    add("--trust", action="store_true", help="run the code that another user's run names")
    flags = vars(parser.parse_args(words))
    as_json = flags.pop("json")
    start_without_thread_pools()
    with redirect_stdout(sys.stderr):  # what an environment prints must not spoil the JSON
        from ppo_mpi.tools.scoring import evaluate_policy

        found = evaluate_policy(**flags)
    if launcher_rank() == 0:
        print(json.dumps(found) if as_json else inert(_report(found, flags["video"])))
    return 0


def _report(found: dict[str, Any], video: Path | None) -> str:
    returns, lengths, count = found["returns"], found["lengths"], found["episodes"]
    actions = "sampled" if found["stochastic"] else "most likely"
    mean = f"{found['mean_return']:.6g}"
    if found["interval"]:
        mean += " (95% interval {:.6g} to {:.6g})".format(*found["interval"])
    if "lm" in found:
        title = f"{found['lm']} on {found['prompts']}: {count} completed, {actions} tokens"
    else:
        task = found["env"] + " (held out)" * found.get("held_out", False)
        title = f"{task}: {count} episode{'s' * (count > 1)}, {actions} actions"
    lines = [
        title,
        f"return  mean {mean}, min {min(returns):.6g}, max {max(returns):.6g}",
        f"length  mean {found['mean_length']:.6g}, min {min(lengths)}, max {max(lengths)}",
    ]
    if "agents" in found:
        against = f", against {found['opponent']}" if "opponent" in found else ""
        lines.append(f"team    mean {found['team_return']:.6g}, its agents' returns added{against}")
    for name, own in found.get("agents", {}).items():
        counts = [
            f"{own[key]} {key}" for key in ("episodes", "wins", "draws", "losses") if key in own
        ]
        lines.append(f"  {name}: mean {own['mean_return']:.6g}; {', '.join(counts)}")
    for name, value in found.get("rewards", {}).items():
        lines.append(f"reward  {name}: " + ("never applied" if value is None else f"{value:.6g}"))
    if found["unfinished"]:
        lines.append(f"{found['unfinished']} did not end in {max(lengths):,} steps (--max-steps).")
    return "\n".join(lines + ([f"video   {video}"] if video else []))


if __name__ == "__main__":
    sys.exit(run_command(main))
