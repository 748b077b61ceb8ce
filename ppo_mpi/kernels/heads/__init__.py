"""The parts of `nets/distributions.py`, on Columns, so that the lanes run along the rows."""
