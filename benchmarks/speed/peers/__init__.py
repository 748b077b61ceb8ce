"""Programs that the harness starts, one process a run. Each times itself with a `Stopwatch`."""
