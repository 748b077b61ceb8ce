"""TRL's GRPO, in float32 and with no gradient checkpointing, which is its quickest form."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed.peers.stopwatch import Stopwatch
from benchmarks.speed.workloads import (
    CORES,
    GROUP,
    NEW_TOKENS,
    PROMPTS,
    TEXT_LEARNING_RATE,
    by_turns,
)


class Timing(TrainerCallback):
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.watch.start()

    def on_step_end(self, settings: Any, state: Any, control: Any, **_: Any) -> None:
        steps = state.global_step
        self.watch.end_iteration(steps * self.watch.workload.num_envs, steps)
        control.should_training_stop = self.watch.done


def main() -> None:
    watch = Stopwatch()
    workload, turns = watch.workload, (("system", "system"), ("user", "question"))
    torch.set_num_threads(CORES)
    rows = [
        {"prompt": [{"role": role, "content": row[key]} for role, key in turns]}
        for row in map(json.loads, Path(PROMPTS).read_text().splitlines())
    ]
    rank = workload.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            num_generations=GROUP,
            per_device_train_batch_size=workload.batch_size,
            max_completion_length=NEW_TOKENS,
            max_steps=10**6,
            learning_rate=TEXT_LEARNING_RATE,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
        )
        given = workload.env, by_turns, settings, Dataset.from_list(rows)
        GRPOTrainer(*given, peft_config=lora, callbacks=[Timing(watch)]).train()
    watch.write()


if __name__ == "__main__":
    main()
