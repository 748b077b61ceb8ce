"""Spaces, networks, and the torch backend that acts and learns with them."""
