"""Other trainers' names for our options, for a better hint than the nearest spelling gives."""

from collections.abc import Callable

from ppo_mpi.config import OPTIONS
from ppo_mpi.errors import did_you_mean

# From Stable-Baselines3 and its Zoo, CleanRL, RLlib, Tianshou, rsl_rl, rl_games and ppo_ewma.
_THEIRS = {
    "env": "env_id env_name gym_id task",
    "num_envs": "n_envs training_num num_actors",
    "rollout_steps": "n_steps num_steps nstep nsteps horizon horizon_length num_steps_per_env "
    "rollout_fragment_length unroll_length",
    "total_steps": "n_timesteps total_timesteps num_timesteps timesteps interacts_total",
    "batch_size": "minibatch_size mini_batch_size sgd_minibatch_size",
    "epochs": "n_epochs num_epochs update_epochs ppo_epochs noptepochs num_sgd_iter mini_epochs "
    "num_learning_epochs repeat_per_collect n_epoch_pi",
    "lr": "learning_rate step_size",
    "lr_schedule": "anneal_lr lr_decay",
    "gamma": "discount discount_factor",
    "gae_lambda": "lam lambda lambda_",
    "clip": "clip_range cliprange clip_coef clip_param clip_eps eps_clip e_clip",
    "value_clip": "clip_range_vf clip_vloss vf_clip_param",
    "ent_coef": "entropy_coef entropy_coeff entropy_cost entcoef",
    "vf_coef": "value_coef value_loss_coef vf_loss_coeff critic_coef vfcoef",
    "kl_coef": "kl_coeff kl_penalty",
    "max_grad_norm": "grad_clip grad_norm clip_grad_norm",
    "hidden": "net_arch policy_kwargs hidden_sizes hidden_size hidden_dims fcnet_hiddens",
    "activation": "activation_fn fcnet_activation",
    "log_std": "log_std_init",
    "normalize_obs": "normalize norm_obs normalize_input normalize_observations",
    "normalize_reward": "norm_reward rew_norm rnorm",
    "normalize_advantage": "norm_adv",
    "wrappers": "env_wrapper",
    "frame_stack": "n_stack",
    "recurrent": "use_lstm",
    "eval_every": "eval_freq",
    "eval_episodes": "n_eval_episodes",
    "checkpoint_every": "save_freq save_interval",
    "out": "log_dir logdir output_dir tensorboard_log",
}
_OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}
_MINIBATCH_COUNTS = ("num_minibatches", "nminibatch", "nminibatches", "num_mini_batches")


def option_hint(name: str, spell: Callable[[str], str] = str) -> str:
    """What to use in place of an unknown option, with a leading space."""
    if name in _MINIBATCH_COUNTS:
        return f" Give {spell('batch_size')}: num_envs × rollout_steps over that count."
    if name in _OURS:
        return f" Did you mean {spell(_OURS[name])}?"
    return did_you_mean(spell(name), map(spell, OPTIONS)) or " --help lists the options."
