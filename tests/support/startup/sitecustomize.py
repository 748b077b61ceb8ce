"""Imported by every Python that a test starts. It takes a third off the time of a short job."""

import atexit
import gc
import sys

# Garbage collections walk the objects of Numba and torch while they are imported, and again at the
# end. The other exit functions run before this one.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


class SciPyForMpe2:
    """Numba and transformers import SciPy if they find it. A default install has none."""

    def find_spec(self, name, path, target=None):
        if name == "mpe2" and sys.modules.get("scipy") is None:
            sys.modules.pop("scipy", None)


sys.modules["scipy"] = None
sys.modules["dm_control"] = None  # of the studies; Shimmy imports it if it can, and it needs SciPy
sys.meta_path.insert(0, SciPyForMpe2())
