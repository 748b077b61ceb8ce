"""Options that matter only beside another one."""

from ppo_mpi.config import Config


def inert_options(config: Config) -> dict[str, str]:
    """Each option that has no effect in this run, with what it lacks."""
    needs = {
        "ewma_decay": ("an -ewma algo", config.has_ewma),
        "phase_iterations aux_epochs clone_coef": ("a ppg algo", config.has_auxiliary_phase),
        "memory_size chunk_steps": ("recurrent", config.recurrent),
        "batch_min batch_max batch_overhead": ("batch_auto", config.batch_auto),
        "eval_episodes": ("eval_every", config.eval_every),
        "advantage_decay": ("normalize_advantage", config.normalize_advantage),
        "hidden activation encoder": ("the built-in model", not config.model),
    }
    return {
        name: needed
        for names, (needed, present) in needs.items()
        if not present
        for name in names.split()
    }
