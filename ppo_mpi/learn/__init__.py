"""From rollouts to new weights: advantages, losses and gradient steps."""
