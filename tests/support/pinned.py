"""Small runs of every kind, stopped half-way, with the weights that each ends on if left alone.

    python -m tests.support.pinned FOLDER

writes them. `tests/fixtures/format1/kinds` holds a released version's, and is never written again.
"""

import hashlib
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from safetensors.numpy import load_file

from ppo_mpi import Trainer
from tests.support.runs import TINY

SMALL = TINY | {"num_envs": 4, "shards": 2, "hidden": (4,), "total_steps": 384}
SMALL |= {"tensorboard": False}
SCALED = {"normalize_obs": True, "normalize_reward": True}
MEMORY = {"memory_size": 4, "chunk_steps": 4}
TEXT = {"lm": "lm", "prompts": "prompts.txt", "reward": "tests.support.text:share_of_good"}
TEXT |= {"num_envs": 8, "shards": 2, "total_steps": 32, "max_new_tokens": 6, "lr": 1e-2}
TEXT |= {"tensorboard": False, "quiet": True}
GAMES, SEAMS = "tests.support.games:", "tests.support.seams:"

ON_ENVIRONMENTS = {
    "compiled": {"ent_coef": 0.01, "kl_coef": 0.1, "value_clip": 0.2, "lr_schedule": "linear"},
    "own-compiled": {"env": "tests.support.compiled_envs:Walk", "eval_every": 128},
    "mujoco": {"env": "Hopper-v5", **SCALED},
    "python": {"vector": "sync", "frame_stack": 2, "eval_every": 128, "eval_episodes": 3},
    "native": {"vector": "native", "batch_schedule": "0:32,100:16,300:64", "target_kl": 0.01},
    "torch": {"env": "Pendulum-v1", "backend": "torch", "distribution": "beta", **SCALED},
    "recurrent": {"recurrent": "lstm", "rollout_steps": 14, "algo": "ppo-ewma", **MEMORY},
    "scheduled": {"schedule": {"clip": "0:0.3,384:0.1", "lr": "0:1e-3,384:0"}},
    "adaptive": {"batch_auto": True, "batch_min": 8, "lr_schedule": "adaptive"},
    "invariant": {"batch_schedule": "0:32,200:16", "batch_scaling": "invariant", "epochs": 1}
    | {"algo": "ppo-ewma"},
    "hooks": {"advantages": SEAMS + "looped_gae", "policy_loss": SEAMS + "clipped"}
    | {"optimizer": SEAMS + "two_optimizers", "extra_reward": "tests.support.pinned:bonus"},
    "own-model": {"model": "tests.support.networks:own_heads"},
    "ppg": {"algo": "ppg-ewma", "phase_iterations": 2, "aux_epochs": 1},
    "replay": {"env": "Pendulum-v1", "replay_iterations": 3, "prioritized": True, "staleness": 1},
    "team": {"env": GAMES + "Meadow", "central_critic": True, "eval_every": 128, **SCALED},
    "separate": {"env": GAMES + "Meadow", "policies": "separate", "recurrent": "gru", **MEMORY},
    "self-play": {"env": GAMES + "Nim", "self_play": 0.6, "pool_size": 2, "pool_every": 1},
}
KINDS = {name: SMALL | options for name, options in ON_ENVIRONMENTS.items()} | {
    "text": TEXT | {"batch_size": 4, "reference_kl_target": 0.5},
    "grpo": TEXT | {"algo": "grpo", "group_size": 4, "lora_rank": 2, "eval_prompts": "held.txt"},
}


def bonus(rollout):
    return {"bonus": -0.1 * rollout["logp"]}


def digest(run):
    """Of the tensors in a run's latest and best policy or model."""
    found = hashlib.sha256()
    for file in sorted([*Path(run).glob("*policy.safetensors"), *Path(run).glob("*model/*ors")]):
        for name, tensor in sorted(load_file(file).items()):
            found.update(name.encode() + tensor.tobytes())
    return found.hexdigest()


def machine():
    """What the bits depend on, beside the code."""
    from llvmlite import binding

    packages = "numpy", "numba", "torch", "gymnasium", "mujoco", "transformers", "peft"
    return {"cpu": binding.get_host_cpu_name()} | {name: version(name) for name in packages}


def stop_half_way(trainer, epoch, total_step):
    if 2 * trainer.env_steps >= trainer.total_steps:
        trainer.stop()


def main(folder):
    from tests.support.text import PROMPTS, saved

    folder.mkdir(parents=True)
    os.chdir(folder)  # so that no file holds this machine's path
    saved("lm")
    Path("prompts.txt").write_text("\n".join(PROMPTS) + "\n")
    Path("held.txt").write_text("b a\nj i h\n")
    digests = {}
    for name, options in KINDS.items():
        Trainer(out="whole", **options).fit()
        digests[name] = digest("whole")
        shutil.rmtree("whole")
        Trainer(out=name, **options).fit(stop_half_way)
        shutil.rmtree(f"{name}/control")
        for unwanted in Path(name, ".lock"), *Path(name).rglob("README.md"):
            unwanted.unlink()
    recorded = {"machine": machine(), "digests": digests}
    Path("weights.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
