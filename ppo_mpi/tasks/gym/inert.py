"""Name the options that have no effect in this environment, which the config alone cannot tell."""

from collections.abc import Iterator

from ppo_mpi.config.options import Config
from ppo_mpi.config.resolve import find_preset
from ppo_mpi.nets.codecs import Codecs


def inert_in_spaces(config: Config, codecs: Codecs) -> Iterator[str]:
    seen = codecs.observation
    no_vector = "observations other than images", seen.features
    yield from _lacking(
        config,
        encoder=("an image observation", seen.images),
        log_std=("continuous actions", codecs.action.continuous),
        hidden=no_vector,
        value_hidden=no_vector,
        activation=no_vector,
        layer_norm=no_vector,
        normalize_obs=no_vector,
        # An explicit encoder sets it, and answers for it.
        small_images=("a small grid as the only image", seen.has_grids or config.is_set("encoder")),
    )


def inert_in_infos(config: Config, keys: set[str]) -> Iterator[str]:
    yield from _lacking(config, episodic_life=("info['lives']", "lives" in keys))


def _lacking(config: Config, **needs: tuple[str, object]) -> Iterator[str]:
    """A preset serves many environments, so what it sets is not held against the user."""
    task = config.env if isinstance(config.env, str) else ""
    for name, (what, present) in needs.items():
        if present or not config.is_set(name) or name in config.inert_options():
            continue
        if find_preset(config.preset, task)[1].get(name) != getattr(config, name):
            yield f"{name} has no effect without {what}, which this environment does not have."
