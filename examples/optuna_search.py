"""Search for a step size and a discount with Optuna, and stop poor trials early.

pip install optuna
python examples/optuna_search.py

Run it without mpirun: each trial is a run on one rank, with its own folder under runs/.
"""

import optuna

from ppo_mpi import Trainer

EPOCHS = 4


def objective(trial: optuna.Trial) -> float:
    trainer = Trainer(
        env="CartPole-v1",
        lr=trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        gamma=1 - trial.suggest_float("one_minus_gamma", 0.005, 0.1, log=True),
        epochs=EPOCHS,
        total_steps=10_240,
        quiet=True,
    )
    pruned = False
    for epoch, _ in trainer.fitter():
        # In an iteration's first epoch, metrics has just become that of the iteration before.
        if epoch % EPOCHS == 1 and trainer.metrics.get("episode_return") is not None:
            trial.report(trainer.metrics["episode_return"], trainer.metrics["env_steps"])
            if trial.should_prune():
                pruned = True
                trainer.stop()  # with a checkpoint, so even a pruned trial can be resumed
    if pruned:
        raise optuna.TrialPruned
    return trainer.metrics["episode_return"]


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=4096),
    )
    study.optimize(objective, n_trials=8)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"best {study.best_params}")
    print(f"pruned {len(pruned)} of {len(study.trials)}, return {study.best_value:.1f}")
