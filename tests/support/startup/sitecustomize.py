"""Imported by every Python that a test starts.

A short job spends a quarter of its time in the interpreter's last garbage collections, which walk
the objects of Numba and torch. The other exit functions run before this one.
"""

import atexit
import gc

atexit.register(gc.freeze)
