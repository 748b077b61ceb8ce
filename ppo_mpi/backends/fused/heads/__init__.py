"""The parts of `models/distribution.py`, on Columns, so that the lanes run along the rows."""
