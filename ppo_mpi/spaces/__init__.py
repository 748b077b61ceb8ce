"""Between Gymnasium spaces and the flat arrays that rollouts and models use."""
