"""Write a run's policy as one ONNX file: raw observations in, the environment's actions out."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ppo_mpi.base.messages import inert
from ppo_mpi.config.flags import Parser, run_command
from ppo_mpi.parallel.process import launcher_rank
from ppo_mpi.tools.outputs import check_output


def main(words: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder or a policy file")
    add("--onnx", type=Path, metavar="FILE", required=True, help="ends in .onnx")
    add("--best", action="store_true", help="the run's best policy, not its latest")
    add("--model", help="module:factory, if the run's cannot be imported by name")
    add("--agent", help="whose policy, if the run has several")
    add("--trust", action="store_true", help="run the code that another user's run names")
    flags = parser.parse_args(words)
    if launcher_rank() != 0:
        return 0

    from ppo_mpi.tasks.policy_file import StoredPolicy
    from ppo_mpi.tools.onnx_file import export_onnx

    check_output(flags.onnx, "--onnx", (".onnx",))
    stored = StoredPolicy.read(flags.run, flags.best, flags.trust).of_agent(flags.agent)
    ports, agreement = export_onnx(stored, flags.onnx, flags.model)
    lines = [f"Wrote {flags.onnx} ({flags.onnx.stat().st_size:,} bytes)."]
    lines += [f"  {side:6} {port}" for side, described in ports.items() for port in described]
    lines.append(
        f"Checked in onnxruntime against load_policy on {agreement.observations} observations: "
        f"{agreement.differing_choices} discrete choices differ, and continuous actions by at "
        f"most {agreement.largest_difference:.2g}."
    )
    print(inert("\n".join(lines)))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
