"""rejax's PPO, with gymnax's CartPole compiled into the loop and no evaluation or logging."""

import os
from typing import Any

from benchmarks.speed.peers.stopwatch import Stopwatch
from benchmarks.speed.workloads import HIDDEN, LEARNING_RATE

# Enough work in one compiled call that dispatch from Python does not count.
STEPS_A_CALL = 65_536


def main() -> None:
    watch = Stopwatch()
    workload = watch.workload
    # XLA has no thread option: it sizes its pools from the cores it may use when it loads.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: watch.setting["threads"]])
    import jax
    from rejax import PPO

    algo = PPO.create(
        env=workload.env,
        agent_kwargs={"hidden_layer_sizes": HIDDEN, "activation": "tanh"},
        num_envs=workload.num_envs,
        num_steps=workload.rollout_steps,
        num_minibatches=workload.iteration_steps // workload.batch_size,
        num_epochs=workload.epochs,
        learning_rate=LEARNING_RATE,
        max_grad_norm=0.5,
    )

    def train(state: Any) -> Any:
        iterations = STEPS_A_CALL // workload.iteration_steps
        return jax.lax.fori_loop(0, iterations, lambda _, ts: algo.train_iteration(ts), state)

    state = jax.jit(algo.init_state)(jax.random.PRNGKey(0))
    compiled = jax.jit(train).lower(state).compile()
    watch.start()
    while not watch.done:
        state = jax.block_until_ready(compiled(state))
        # The actor and the critic have an optimiser each, and both step on every minibatch.
        watch.end_iteration(int(state.global_step), int(state.actor_ts.step))
    watch.write()


if __name__ == "__main__":
    main()
