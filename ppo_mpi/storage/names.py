"""What the files of a run folder are called."""

from pathlib import Path

CONFIG, GIVEN, SUMMARY = "config.toml", "given.json", "summary.json"
EPOCHS, METRICS, CHANGES, SAMPLES = (
    "epochs.jsonl",
    "metrics.jsonl",
    "changes.jsonl",
    "samples.jsonl",
)
POLICY, BEST_POLICY = "policy.safetensors", "best_policy.safetensors"
RESTARTS = "restarts.jsonl"
FAILED_EPISODE = "failed_episode.safetensors"
# Whether the run has had a checkpoint, and how far trained its policy files are.
SAVED = ".saved.json"
CHECKPOINTS, CONTROL, MODEL = "checkpoints", "control", "model"
BEST_MODEL = "best_model"


def holds_run(path: Path) -> bool:
    # A config.toml alone may be the user's own file.
    if (path / CONFIG).is_file() and ((path / GIVEN).is_file() or (path / SUMMARY).is_file()):
        return True
    return any((path / CHECKPOINTS).glob("[0-9]*/arrays.safetensors"))
