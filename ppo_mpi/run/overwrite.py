"""Make room for a new run in a folder that holds one. Nothing is deleted."""

import os
from pathlib import Path

from ppo_mpi.base import files
from ppo_mpi.base.messages import log
from ppo_mpi.base.trees import tree_items
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.policy_file import is_text_run

# It is hidden, so commands that search for runs pass it by.
OVERWRITTEN = ".overwritten"
# In the order of moving. The last make the folder a run, so a move that was cut short can go on.
_OF_A_RUN = (
    *(files.POLICY, files.BEST_POLICY, files.EPOCHS, files.METRICS, files.CHANGES, files.SAMPLES),
    *(files.RESTARTS, files.PROVENANCE, files.CALLS, files.FAILED_EPISODE, files.CONTROL),
    *(files.TENSORBOARD, "wandb.json", "mlflow.json", ".saved.json"),
    *(files.SUMMARY, files.GIVEN, files.CONFIG, files.CHECKPOINTS),
)


def check_not_needed(run: Path, config: Config) -> None:
    """A resume may read these options again, and would find the new run in the old one's place."""
    moved = [run.resolve() / name for name in _names(run, config)]
    for name, value in storable(config).items():
        kind = OPTIONS[name].kind
        if kind not in ("path", "table") and name not in ("lm", "reward", "opponent"):
            continue
        for text in (text for _, text in tree_items(value) if isinstance(text, str)):
            place = Path(os.path.realpath(text)) if text and os.path.exists(text) else None
            is_run = kind != "table" and place == run.resolve()
            if place and (is_run or any(map(place.is_relative_to, moved))):
                raise UsageError(
                    f"{name} reads {text!r}, which belongs to the run that overwrite would move "
                    "aside. Copy that elsewhere and name the copy, or pass another --out."
                )


def move_aside(run: Path, config: Config) -> None:
    """By the job that holds the folder. Files that are not the run's stay."""
    home = run / OVERWRITTEN
    with files.writing(home):
        (partial := home / ".partial").mkdir(parents=True, exist_ok=True)
        # TensorBoard reads any file below its folder that has "tfevents" in its name.
        for events in list((run / files.TENSORBOARD).glob("*tfevents*")):
            events.rename(events.with_name(events.name.replace("tfevents", "overwritten")))
        numbers = [int(path.name) for path in home.iterdir() if path.name.isdecimal()]
        place = home / str(1 + max(numbers, default=0))
        # A move that was cut short may have left files there, of this run or of one before it.
        names = [name for name in _names(run, config) if os.path.lexists(run / name)]
        if any(os.path.lexists(partial / name) for name in names):
            partial.rename(place)
            return move_aside(run, config)
        for name in names:
            (run / name).rename(partial / name)
        partial.rename(place)
        files.sync_path(run)
    log.info(f"The earlier run is now in {place}")


def _names(run: Path, config: Config) -> tuple[str, ...]:
    """Outside text runs, a folder named model is the user's."""
    models = (files.MODEL, files.BEST_MODEL) if config.lm or is_text_run(run) else ()
    return *models, *files.kept_best_policies(run), *_OF_A_RUN
