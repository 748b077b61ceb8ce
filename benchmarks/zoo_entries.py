"""Which entries of an RL Zoo file train for 64 env steps as they are.

python benchmarks/zoo_entries.py path/to/rl_zoo3/hyperparams/ppo.yml
"""

import importlib
import io
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, suppress
from pathlib import Path

from ruamel.yaml import YAML

from ppo_mpi import Trainer, UsageError

STAND_INS = {"default": "FrozenLake-v1", "atari": "PongNoFrameskip-v4"}


def outcome(file: str, env: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        try:
            Trainer(env, config=file, total_steps=64, out=folder, quiet=True).fit()
        except (UsageError, ImportError) as error:
            return "refused" if file in str(error) else "no environment", str(error)[:100]
    return "trains", ""


def main(file: str) -> None:
    with suppress(ImportError):
        importlib.import_module("pybullet_envs_gymnasium")
    counts: Counter[str] = Counter()
    for entry in YAML(typ="safe").load(Path(file)):
        kind, detail = outcome(file, STAND_INS.get(entry, entry))
        counts[kind] += 1
        print(f"{entry:38} {kind:15} {detail}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1])
