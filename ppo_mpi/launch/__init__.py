"""Start other processes: the ranks of one job, or the runs of a sweep."""
