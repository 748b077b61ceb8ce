"""`--env mjlab:TASK`."""

import io
from contextlib import redirect_stdout
from typing import Any

from ppo_mpi.errors import UsageError, did_you_mean, import_extra


def make(
    task: str, num_envs: int, device: str = "cpu", /, play: bool = False, **changes: Any
) -> Any:
    """As mjlab's own trainer makes it. `changes` are to its config, by dotted names."""
    import torch

    # Each rank would print tables of all the task's terms.
    with redirect_stdout(io.StringIO()):
        registry = import_extra("mjlab.tasks.registry", "mjlab", f"mjlab:{task}")
        import warp
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.rl import RslRlVecEnvWrapper

        warp.config.log_level = warp.LOG_WARNING  # or it names each kernel that it loads
        if task not in (known := registry.list_tasks()):
            hint = did_you_mean(task, known) or f" It has: {', '.join(known)}."
            raise UsageError(f"mjlab has no task {task!r}.{hint}")
        config = registry.load_env_cfg(task, play)
        for name, value in changes.items():
            _change(config, name, value)
        config.scene.num_envs, config.seed = num_envs, torch.initial_seed() % 2**31
        env = ManagerBasedRlEnv(config, device)
    return RslRlVecEnvWrapper(env, registry.load_rl_cfg(task).clip_actions)


def _change(config: Any, name: str, value: Any) -> None:
    if name in ("seed", "scene.num_envs"):
        flag = "--seed" if name == "seed" else "--num-envs"
        raise UsageError(f"env_kwargs cannot set mjlab's {name}. Use {flag}.")
    for part in name.split("."):
        holder = config if isinstance(config, dict) else getattr(config, "__dict__", {})
        if part not in holder:
            hint = did_you_mean(part, holder) or f" There it has: {', '.join(holder) or 'nothing'}."
            raise UsageError(f"env_kwargs names {name}, but the task has no {part!r}.{hint}")
        config = holder[part]
    holder[part] = tuple(value) if isinstance(config, tuple) and isinstance(value, list) else value
