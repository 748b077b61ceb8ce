"""How many float32 values one vector holds, on the CPU that Numba compiles for."""

from numba.core import config
from numba.core.codegen import get_host_cpu_features

_ASKED = getattr(config, "CPU_FEATURES", None)
_FEATURES = get_host_cpu_features() if _ASKED is None else _ASKED

# Arm's registers hold 4, but there are enough of them to work in pairs.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES or "+neon" in _FEATURES else 4
