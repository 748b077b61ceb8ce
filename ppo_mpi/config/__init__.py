"""Options: how each is declared, read, resolved and stored, and the plan that follows from them."""
