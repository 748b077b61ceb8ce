"""The usual task: an actor-critic in Gymnasium environments."""
