"""What to optimise, on which data, in which phases."""
