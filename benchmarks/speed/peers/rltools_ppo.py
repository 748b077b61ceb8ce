"""rl-tools' PPO, with its own C++ Pendulum compiled into the loop and no evaluation or logging."""

import os

from benchmarks.speed.peers.stopwatch import Stopwatch
from benchmarks.speed.workloads import LEARNING_RATE

_ENVIRONMENT = """
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = rl_tools::rl::environments::Pendulum<
    rl_tools::rl::environments::pendulum::Specification<T, TI>>;
"""


def main() -> None:
    watch = Stopwatch()
    workload, blas = watch.workload, watch.setting["blas"]
    import rltools

    folder = os.path.join(rltools.CACHE_PATH, "pendulum")
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "environment.h"), "w") as header:
        header.write(_ENVIRONMENT)
    network = {"HIDDEN_DIM": workload.hidden[0], "NUM_LAYERS": len(workload.hidden) + 1}
    network["ACTIVATION_FUNCTION"] = workload.activation.upper()
    module = rltools.PPO(
        {"path": folder, "observation_dim": 3, "action_dim": 1},
        interface_name=f"{workload.name}_{blas}",
        enable_blas=blas == "mkl",
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=10**9,
        EPISODE_STEP_LIMIT=200,
        N_ENVIRONMENTS=workload.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=workload.rollout_steps,
        BATCH_SIZE=workload.batch_size,
        N_EPOCHS=workload.epochs,
        OPTIMIZER_ALPHA=LEARNING_RATE,
        **{
            f"{net}_{name}": value for net in ("ACTOR", "CRITIC") for name, value in network.items()
        },
    )
    state, iterations = module.State(0), 0
    # It shows no counters, so these follow from the sizes that it was compiled for.
    grad_steps = workload.epochs * workload.iteration_steps // workload.batch_size
    watch.start()
    while not watch.done:
        state.step()
        iterations += 1
        watch.end_iteration(iterations * workload.iteration_steps, iterations * grad_steps)
    watch.write()


if __name__ == "__main__":
    main()
