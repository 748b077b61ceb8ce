"""Two ways to act and to compute gradients, behind one interface."""
