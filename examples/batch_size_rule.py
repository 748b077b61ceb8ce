"""Your own batch-size rule: double the batch whenever an epoch moves the policy too far.

python examples/batch_size_rule.py
mpirun -n 2 python examples/batch_size_rule.py
"""

from ppo_mpi import Trainer

KL_LIMIT, LARGEST = 0.005, 1024

if __name__ == "__main__":
    trainer = Trainer(env="CartPole-v1", batch_size=32, total_steps=20_000, quiet=True)
    for epoch, row in trainer.fitter():
        # A row holds global means, so every rank decides alike.
        if row["approx_kl"] > KL_LIMIT and trainer.batch_size < LARGEST:
            trainer.batch_size *= 2  # holds from the next epoch
            if trainer.rank == 0:
                print(f"epoch {epoch}: KL {row['approx_kl']:.4f}, batch_size {trainer.batch_size}")
    if trainer.rank == 0:
        print(f"return {trainer.metrics['episode_return']:.1f}")
