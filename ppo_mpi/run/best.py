"""What the best policy was picked on, and what becomes of it when a resume changes that."""

import hashlib
import json
from pathlib import Path

from ppo_mpi.base.files import BEST_POLICY, KEPT_BEST_POLICY, write_whole
from ppo_mpi.base.messages import log
from ppo_mpi.base.secrets import hidden
from ppo_mpi.base.trees import tree_items
from ppo_mpi.config.files import storable
from ppo_mpi.config.naming import is_placeholder
from ppo_mpi.config.options import Config
from ppo_mpi.config.plan import is_held_out
from ppo_mpi.run.fingerprint import fingerprint


def held_out_digest(config: Config) -> str | None:
    """None unless a held-out task picks the best policy. Take it before the run uses any object."""
    if not (config.eval_every and is_held_out(config)):
        return None
    given = {"eval_env": config.eval_env, "eval_env_kwargs": config.eval_env_kwargs}
    named = hidden(storable(given))
    # All lambdas have one name, so only their code and values tell them apart.
    is_unnamed = any(is_placeholder(leaf) for _, leaf in tree_items(named))
    code = fingerprint(hidden(given), config, "eval_env") if is_unnamed else ""
    return hashlib.sha256(json.dumps([named, code], sort_keys=True).encode()).hexdigest()[:16]


def keep_best_policy(run: Path, env_steps: int) -> None:
    """Copy it, since the first evaluation on the new task replaces it."""
    best = run / BEST_POLICY
    if best.exists():
        kept = run / KEPT_BEST_POLICY.format(env_steps)
        write_whole(kept, best.read_bytes())
        log.warning(
            "The evaluation task has changed, so the search for the best policy starts anew. "
            f"The best so far is kept as {kept}."
        )
