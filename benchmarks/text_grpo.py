"""Completions a CPU second and peak memory of GRPO, beside TRL's trainer.

    pip install trl
    python benchmarks/text_grpo.py [--lora-rank N] [--threads N] [--checkpointing]

Each trainer runs in a process of its own, in float32, with the same model, prompts, sizes and
threads. The clock is read whenever the reward is called, so it covers whole iterations of decoding
and training, and no loading or saving. The peak memory is that of the whole process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPTS = Path(__file__).parents[1] / "examples" / "text_choice_prompts.jsonl"
GROUP, MICRO_BATCH, LR = 8, 16, 1e-6


def ours(flags, reward, out: str) -> None:
    from ppo_mpi import Trainer

    Trainer(
        lm=flags.lm,
        prompts=PROMPTS,
        chat_template=True,
        reward=reward,
        algo="grpo",
        group_size=GROUP,
        num_envs=flags.completions,
        micro_batch_size=MICRO_BATCH,
        max_new_tokens=flags.tokens,
        total_steps=flags.completions * flags.iterations,
        lora_rank=flags.lora_rank,
        lr=LR,
        threads=flags.threads,
        tensorboard=False,
        quiet=True,
        out=out,
    ).fit()


def trl(flags, reward, out: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    turns = ("system", "system"), ("user", "question")
    rows = [
        {"prompt": [{"role": role, "content": row[key]} for role, key in turns]}
        for row in map(json.loads, PROMPTS.read_text().splitlines())
    ]
    settings = GRPOConfig(
        out,
        num_generations=GROUP,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=flags.completions // MICRO_BATCH,
        max_completion_length=flags.tokens,
        max_steps=flags.iterations,
        learning_rate=LR,
        gradient_checkpointing=flags.checkpointing,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    rank = flags.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    GRPOTrainer(flags.lm, reward, settings, Dataset.from_list(rows), peft_config=lora).train()


def measure(flags) -> dict[str, float]:
    times = []

    def reward(completions, **_):
        times.append(time.process_time())
        return [float(number % 2) for number in range(len(completions))]

    with tempfile.TemporaryDirectory() as folder:
        {"ours": ours, "trl": trl}[flags.only](flags, reward, f"{folder}/run")
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "rate": flags.completions * (len(times) - 1) / (times[-1] - times[0]),
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora-rank", type=int, default=8, help="0 trains all weights")
    parser.add_argument("--completions", type=int, default=16, choices=range(16, 257, 16))
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--iterations", type=int, default=3, choices=range(2, 100), metavar="N")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--checkpointing", action="store_true", help="TRL recomputes activations")
    parser.add_argument("--only", choices=("ours", "trl"), help="measure one, and print JSON")
    flags = parser.parse_args()
    if flags.only:
        print(json.dumps(measure(flags)))
        return
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(flags.threads))
    for name in "ours", "trl":
        words = [sys.executable, *sys.argv, "--only", name]
        printed = subprocess.check_output(words, env=os.environ | threads, text=True)
        found = json.loads(printed.splitlines()[-1])
        print(f"{name:5}{found['rate']:6.2f} completions a CPU second, {found['gigabytes']:.2f} GB")


if __name__ == "__main__":
    main()
