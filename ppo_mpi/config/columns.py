"""The names that the trainer logs, which a user's own figures may not take."""

from collections.abc import Iterable

from ppo_mpi.errors import UsageError

EPOCH_COLUMNS = frozenset(
    "epoch iteration phase batch_size minibatches samples lr grad_norm kl_stop loss_policy "  # noqa: SIM905
    "loss_value entropy approx_kl clip_fraction loss_auxiliary loss_clone loss_reference".split()
)
METRIC_COLUMNS = frozenset(
    "iteration epoch env_steps grad_steps skipped_steps episodes episode_return episode_length "  # noqa: SIM905
    "eval_return batch_size num_envs rollout_steps lr noise_scale seconds steps_per_second "
    "time_env time_act time_learn time_wait env_restarts".split()
)


def check_term_names(option: str, names: Iterable[object], also_taken: Iterable[str] = ()) -> None:
    taken = (
        EPOCH_COLUMNS if "loss" in option else METRIC_COLUMNS | {"explained_variance", *also_taken}
    )
    for name in names:
        if name in taken or not isinstance(name, str):
            raise UsageError(f"{option} cannot name a term {name!r}. Choose another name.")
