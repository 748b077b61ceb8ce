"""Each layer: its forward and backward kernels, and the function that puts them on a Tape."""
