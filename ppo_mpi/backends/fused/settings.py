"""The kernels' settings: arrays of numbers, and the name of each place in them."""

from functools import lru_cache

import numpy as np

from ppo_mpi.backends.interface import Objective

SIZE, DEVIATIONS, IS_RELU, OBS_LIMIT = range(4)
CLIP, VALUE_CLIP, VF_COEF, ENT_COEF, KL_COEF, PROXIMAL = range(6)
# What PROXIMAL can hold: the policy that the ratio is clipped against.
BEHAVIOUR, STORED, AVERAGE = range(3)
# A layer's row. The last two say where its tensors start in the flat vector.
INPUTS, OUTPUTS, WEIGHT, BIAS = range(4)


def of_model(size: int, deviations: int, is_relu: bool, obs_limit: float) -> np.ndarray:
    return np.array([size, deviations, is_relu, obs_limit], np.float64)


@lru_cache(maxsize=4)
def of_objective(objective: Objective, has_stored_proximal: bool) -> np.ndarray:
    clips = objective.clip, objective.value_clip or 0
    weights = objective.vf_coef, objective.ent_coef, objective.kl_coef
    proximal = AVERAGE if objective.ewma else STORED if has_stored_proximal else BEHAVIOUR
    return np.array([*clips, *weights, proximal], np.float64)
