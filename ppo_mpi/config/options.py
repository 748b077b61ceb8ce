"""Every option. One name serves as flag, TOML key and Python keyword."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

VERSION = "0.1.0"

Change = Literal["epoch", "iteration", "resume", "never"]
Named = str | Callable[..., Any]


class Needs(NamedTuple):
    """What an option has no effect without."""

    what: str
    is_met: Callable[["Config"], object]


@dataclass(frozen=True)
class Option:
    """All that the trainer knows about an option but its effect."""

    group: str
    kind: str
    help: str
    change: Change = "never"
    low: float | None = None
    high: float | None = None
    above: float | None = None
    choices: tuple[str, ...] = ()
    optional: bool = False
    # The kind of task that it applies to; another kind refuses it. "gym" is any environment.
    task: Literal["gym", "one agent", "agents", "text"] | None = None
    needs: Needs | None = None
    # What it helps to build again, which is why a policy file stores it. "critic": its units.
    builds: Literal["environment", "network", "critic"] | None = None
    # With another value, weights of the same shape mean something else: a warm start must match it.
    must_match: bool = False
    # False if the kernels cover its default alone. For the network they keep their own list.
    fused: bool = True
    # Whether it also takes several values, which it then holds as a tuple.
    several: bool = False


_EWMA = Needs("an -ewma algo", lambda config: config.has_ewma)
_PPG = Needs("a ppg algo", lambda config: config.has_auxiliary_phase)
_GROUPS = Needs("algo=grpo or rloo", lambda config: config.has_groups)
_VALUES = Needs("an algo that learns values", lambda config: not config.has_groups)
_VALUE_ERROR = Needs(
    "an algo that learns values, by the built-in loss",
    lambda config: not (config.has_groups or config.value_loss),
)
_HOOK = Needs("a hook", lambda config: config.has_loss_hook or config.has_rollout_hook)
_ADAM = Needs("optimizer=adam or soap", lambda config: not config.has_own_optimizer)
_NORMALISER = Needs("a normaliser", lambda config: config.normalize_obs or config.normalize_reward)
_ADAPTIVE = Needs("lr_schedule=adaptive", lambda config: config.lr_schedule == "adaptive")
_GAUSSIAN = Needs("Gaussian actions", lambda config: config.has_log_std and not config.lm)
_BUILT_IN_MODEL = Needs("the built-in model", lambda config: not (config.model or config.lm))
_FRESH_MODEL = Needs(
    "the built-in model, drawn anew",
    lambda config: not (config.model or config.lm or config.warm_start),
)
_INVARIANT = Needs("batch_scaling=invariant", lambda config: config.batch_scaling == "invariant")
_REPLAY = Needs("replay_iterations above 1", lambda config: config.replay_iterations > 1)
_STACK = Needs(
    "frame_stack, outside EnvPool",
    lambda config: config.frame_stack > 1 and config.vector != "envpool",
)
_EPOCHS = Needs("a second epoch", lambda config: config.epochs > 1 or "epochs" in config.schedule)
_DISCOUNTING = Needs(
    "an algo that learns values", lambda config: not config.has_groups or config.advantages
)
_BUILT_IN_DUAL = Needs(
    "the built-in model and networks=dual",
    lambda config: not config.model and config.networks in ("auto", "dual"),
)


def _with(name: str) -> Needs:
    return Needs(name, lambda config: getattr(config, name))


def _group(name: str) -> Callable[..., Any]:
    def option(default: Any, kind: str, help: str, **rules: Any) -> Any:
        rules.setdefault("optional", default is None)
        rules.setdefault("task", {"Text": "text", "Agents": "agents"}.get(name))
        metadata = {"option": Option(name, kind, help, **rules)}
        if isinstance(default, dict):
            return field(default_factory=dict, metadata=metadata)
        return field(default=default, metadata=metadata)

    return option


_run, _sizes, _limits, _learning, _model, _agents, _text, _resizing, _reuse, _output, _machine = (
    map(
        _group,
        "Run Sizes Limits Learning Model Agents Text Resizing Reuse Output Machine".split(),  # noqa: SIM905
    )
)


# fmt: off
@dataclass(frozen=True)
class Config:
    """A run's resolved options. Every size is global: it counts over all ranks."""

    env: Named = _run("CartPole-v1", "callable", "Gymnasium id, module:Id, module:factory or mjlab:TASK", task="gym", builds="environment")
    env_kwargs: dict[str, Any] = _run({}, "table", "keyword arguments for the environment, as JSON or key=value pairs", task="gym", builds="environment")
    wrappers: tuple[Named, ...] = _run((), "callables", "module:wrapper or module:wrapper(arguments), applied to each environment in order", task="gym", builds="environment")
    obs_keys: tuple[str, ...] = _run((), "words", "keys of a Dict observation to read; by default all", task="one agent", builds="environment", must_match=True)
    atari_preprocessing: bool = _run(False, "bool", "for ALE games: random no-op starts, 4 frames a step, 84 × 84 grey", task="one agent", builds="environment")
    frame_stack: int = _run(1, "int", "observations stacked into one", low=1, high=64, task="one agent", builds="environment", must_match=True)
    frame_padding: tuple[float, ...] = _run((), "floats", "the frames before an episode's start: one number, or a flat observation; by default its first frame", task="one agent", needs=_STACK, builds="environment", must_match=True)
    episodic_life: bool = _run(False, "bool", "learn as if a drop in info['lives'] ended the episode", task="one agent", builds="environment")
    stagger: int = _run(0, "int", "reset environments once between rollouts, at points spread over this many of their steps, so that episodes do not run in step", low=0, high=10**9, task="one agent")
    info_keys: tuple[str, ...] = _run((), "words", "info values to log as means over episode ends, and to give to hooks at every step", change="resume", task="gym")
    env_restarts: int = _run(0, "int", "rebuild an environment that fails, up to this often in 10,000 of its steps", change="resume", low=0, high=10_000, task="gym")
    check_env: str = _run("auto", "choice", "check the first resets and steps; auto tests the seeding only where that is quick", change="resume", choices=("auto", "always", "never"), task="gym")
    seed: int = _run(0, "int", "root of every random stream", low=0, high=2**63 - 1)
    out: str | None = _run(None, "path", "run folder; by default a new one under runs/")
    config: str | None = _run(None, "path", "TOML, YAML or JSON file of options, or an RL Zoo file; flags beat it")
    preset: str | None = _run("auto", "text", "a named set of options: auto picks by environment, none is the default recipe alone, textbook is plain PPO", optional=True)
    resume: str | None = _run(None, "path", "run folder to continue; with a different out, a copy of it continues there")
    scratch: bool = _run(False, "bool", "resume in a temporary copy and leave the run folder untouched")
    overwrite: bool = _run(False, "bool", "start anew in an out that holds a run; that run is moved aside, not deleted")
    force: tuple[str, ...] = _run((), "words", "on resume, options whose given value beats a live change")
    allow_unused: tuple[str, ...] = _run((), "words", "options that may have no effect in this run, as in a control run; any other such is refused")
    trust: bool = _run(False, "bool", "run the code that a resumed run or its config names, though it is another user's")
    warm_start: str | None = _run(None, "path", "run folder, policy file, Stable-Baselines3 .zip or rsl_rl checkpoint whose weights and normaliser start this run", task="gym")
    checkpoint_every: int | None = _run(None, "int", "env steps between checkpoints", change="resume", low=1)
    checkpoint_minutes: float | None = _run(5.0, "float", "longest time between checkpoints", change="resume", above=0, optional=True)
    keep_checkpoints: int = _run(3, "int", "how many checkpoints stay on disk", change="resume", low=2)
    snapshots: bool = _run(True, "bool", "also save a checkpoint whenever that costs under 2% of the time since the last", change="resume")

    num_envs: int = _sizes(8, "int", "environments", change="iteration", low=1, high=2**20)
    rollout_steps: int = _sizes(128, "int", "steps of each environment in one iteration", change="iteration", low=1, high=2**24)
    batch_size: int = _sizes(256, "int", "samples in one gradient step", change="epoch", low=1, high=2**24)
    epochs: int = _sizes(4, "int", "passes over each rollout", change="iteration", low=1, high=10_000)
    shards: int = _sizes(0, "int", "groups of environments that define the result; 0 takes 8, or num_envs if that is fewer", change="resume", low=0, high=2**16)

    total_steps: int | None = _limits(1_000_000, "int", "env steps in the run", change="epoch", low=1, high=10**15, optional=True)
    max_grad_steps: int | None = _limits(None, "int", "gradient steps in the run", change="epoch", low=1, high=10**15)
    max_minutes: float | None = _limits(None, "float", "wall time since this start or resume", change="epoch", above=0)
    target_return: float | None = _limits(None, "float", "finish when episode_return reaches this, over at least 10 episodes", change="epoch")

    algo: str = _learning("ppo", "choice", "what to optimise; grpo and rloo are for lm", choices=("ppo", "ppo-ewma", "ppg", "ppg-ewma", "grpo", "rloo"), builds="network")
    lr: float = _learning(3e-4, "float", "step size", change="epoch", low=0)
    lr_schedule: str = _learning("constant", "choice", "linear decays the step size to 0 over total_steps; adaptive steers it by the KL", change="epoch", choices=("constant", "linear", "adaptive"))
    adaptive_kl: float = _learning(0.03, "float", "approx_kl that the adaptive step size aims at; it falls to 0 over total_steps", change="epoch", above=0, needs=_ADAPTIVE)
    schedule: dict[str, str] = _learning({}, "schedules", "live numbers by env step, linear between the points, such as clip=0:0.2,1e6:0", change="resume")
    optimizer: Named = _learning("adam", "callable", "or module:function of the named parameters that returns torch optimisers, such as torch.optim:RMSprop(alpha=0.9)", choices=("adam", "soap"))
    weight_decay: float = _learning(0.0, "float", "decoupled weight decay, which makes Adam AdamW", change="epoch", low=0, needs=_ADAM)
    adam_epsilon: float = _learning(1e-5, "float", "added to Adam's denominator", above=0, needs=_ADAM)
    gamma: float = _learning(0.99, "float", "discount", change="iteration", low=0, high=1, needs=_DISCOUNTING)
    gae_lambda: float = _learning(0.95, "float", "λ of generalised advantage estimation", change="iteration", low=0, high=1, needs=_DISCOUNTING)
    clip: float = _learning(0.2, "float", "clip range of the probability ratio", change="epoch", above=0)
    value_clip: float | None = _learning(None, "float", "clip range of the value's change", change="epoch", above=0, needs=_VALUE_ERROR)
    vf_coef: float = _learning(0.5, "float", "weight of the squared value error", change="epoch", low=0, needs=_VALUES)
    ent_coef: float = _learning(0.0, "float", "weight of the entropy bonus", change="epoch", low=0)
    kl_coef: float = _learning(0.0, "float", "weight of the penalty ½(log ratio)²", change="epoch", low=0)
    bound_coef: float = _learning(0.0, "float", "weight of the squared distance by which Gaussian means lie beyond the actions' bounds", low=0, task="gym")
    max_grad_norm: float | None = _learning(0.5, "float", "largest norm of the gradient", change="epoch", above=0, optional=True)
    target_kl: float | None = _learning(None, "float", "end an iteration's updates at a minibatch whose KL exceeds this", change="epoch", above=0)
    normalize_obs: bool = _learning(False, "bool", "standardise vector observations with running moments", task="gym", builds="network", must_match=True)
    unit_free: bool = _learning(False, "bool", "both normalisers take in the first rollout before it is learned from, and add no epsilon, so that units do not matter", task="gym", needs=_NORMALISER, builds="network")
    adopt_normalizer: bool | None = _learning(None, "bool", "let normalize_obs take the place of a wrapper's running statistics; a new run does so unless told not to", task="one agent", builds="environment")
    clip_obs: float = _learning(10.0, "float", "largest size of a standardised observation", above=0, high=1e30, needs=_with("normalize_obs"), builds="network")
    normalize_reward: bool = _learning(False, "bool", "divide rewards by the running deviation of the discounted return", builds="critic")
    normalize_advantage: bool = _learning(True, "bool", "standardise advantages over the whole rollout")
    clip_reward: float | None = _learning(None, "float", "learn from rewards clipped to ± this; reported returns stay raw", above=0, builds="critic")
    novelty: float = _learning(0.0, "float", "weight of a reward for unusual observations; it falls to 0 over the first quarter of total_steps", change="iteration", low=0, task="gym", needs=_with("normalize_obs"))
    recompute_advantages: bool = _learning(False, "bool", "recompute values and advantages before each epoch", task="gym", needs=_EPOCHS)
    ewma_decay: float = _learning(8 / 9, "float", "decay of the proximal policy per gradient step (ppo-ewma, ppg-ewma)", low=0, high=0.999999, needs=_EWMA)
    advantage_decay: float = _learning(0.0, "float", "decay of the advantage statistics per iteration", low=0, high=0.999999, needs=_with("normalize_advantage"))
    phase_iterations: int = _learning(32, "int", "policy iterations before each auxiliary phase (ppg)", low=1, high=2**20, needs=_PPG)
    aux_epochs: int = _learning(6, "int", "epochs of each auxiliary phase (ppg)", low=1, high=10_000, needs=_PPG)
    clone_coef: float = _learning(1.0, "float", "weight of the clone loss (ppg)", low=0, needs=_PPG)
    extra_loss: Named | None = _learning(None, "callable", "module:function(batch, outputs) that returns named per-sample loss terms")
    policy_loss: Named | None = _learning(None, "callable", "module:function(batch, outputs) that returns the per-sample loss, in place of the clipped objective")
    value_loss: Named | None = _learning(None, "callable", "module:function(batch, outputs) that returns the per-sample loss, in place of the squared value error", needs=_VALUES)
    extra_reward: Named | None = _learning(None, "callable", "module:function(rollout) that returns named terms, added to the reward that is learned from", task="gym")
    advantages: Named | None = _learning(None, "callable", "module:function(rollout) that returns (advantage, target) and any fields for the batch, in place of GAE")

    model: Named | None = _model(None, "callable", "module:factory(observation_space, action_space) of your own network", task="gym", builds="network")
    hidden: tuple[int, ...] = _model((64, 64), "ints", "widths of the layers that read vector observations", low=1, high=2**14, task="gym", needs=_BUILT_IN_MODEL, builds="network", must_match=True)
    value_hidden: tuple[int, ...] | None = _model(None, "ints", "the value network's widths, if they differ", low=1, high=2**14, task="gym", needs=_BUILT_IN_DUAL, builds="network", must_match=True)
    value_outputs: int = _model(1, "int", "outputs of the critic, for hooks to read and train; the first is the value", low=1, high=2**14, task="gym", needs=_HOOK, builds="network")
    activation: str = _model("tanh", "choice", "nonlinearity of those layers", choices=("tanh", "relu", "elu", "silu", "gelu"), needs=_BUILT_IN_MODEL, builds="network", must_match=True)
    layer_norm: bool = _model(False, "bool", "a LayerNorm before each of those nonlinearities", task="gym", needs=_BUILT_IN_MODEL, builds="network", must_match=True)
    orthogonal_init: bool = _model(True, "bool", "start from orthogonal weights; otherwise as torch's layers do by default", needs=_FRESH_MODEL)
    encoder: str = _model("auto", "choice", "image encoder; auto takes nature above 64 pixels a side", choices=("auto", "small", "nature", "impala"), needs=_BUILT_IN_MODEL, builds="network")
    small_images: bool = _model(False, "bool", "read a grid with sides under 8 as an image, if there is no larger one; naming an encoder sets it", task="gym", builds="network")
    flat_images: int = _model(0, "int", "keep an image of up to this many values in the vector, where the built-in model gives it the small encoder", low=0, high=2**24, task="gym", builds="network", must_match=True)
    networks: str = _model("auto", "choice", "how policy and value share layers; auto is dual for vector observations", choices=("auto", "shared", "detached", "dual"), task="gym", builds="network")
    recurrent: str | None = _model(None, "choice", "recurrent cell", choices=("lstm", "gru"), task="gym", builds="network", must_match=True)
    memory_size: int = _model(64, "int", "width of the recurrent cell", low=1, high=2**14, needs=_with("recurrent"), builds="network")
    chunk_steps: int = _model(16, "int", "length of the sequences that a recurrent policy trains on", low=1, high=2**16, needs=_with("recurrent"))
    log_std: float = _model(0.0, "float", "starting log deviation of Gaussian actions, whose bounds count as ±1", low=-10, high=1, needs=_GAUSSIAN, builds="network")
    distribution: Named = _model("gaussian", "callable", "of continuous actions; or module:Class of your own", choices=("gaussian", "tanh", "beta"), task="gym", builds="network", must_match=True)
    critic_keys: tuple[str, ...] = _model((), "words", "keys of a Dict observation that only the value network sees", task="gym", builds="network", must_match=True)

    policies: str | dict[str, str] = _agents("auto", "policies", "auto shares one among agents with equal spaces; or pairs of an agent-name pattern and a policy's name", choices=("auto", "separate"))
    central_critic: bool = _agents(False, "bool", "values also see env.state(), or else all agents' observations", builds="network")
    opponent: Named | None = _agents(None, "callable", "who plays the other seats: random, a run folder or policy file, or module:function(observation, mask)")
    self_play: float = _agents(0.0, "float", "share of episodes played against a pool of past policies", low=0, high=1)
    pool_size: int = _agents(8, "int", "past policies in that pool", low=2, high=1024, needs=_with("self_play"))
    pool_every: int = _agents(10, "int", "iterations from one policy that joins the pool to the next", change="resume", low=1, needs=_with("self_play"))

    lm: str | None = _text(None, "text", "causal language model to fine-tune: a name or a folder")
    prompts: str | None = _text(None, "path", "file of prompts: plain text with one a line, JSON Lines, YAML, CSV or Parquet", change="resume")
    eval_prompts: str | None = _text(None, "path", "file of held-out prompts, for eval_every and the evaluate command", change="resume")
    prompt_column: str | None = _text(None, "text", "column or JSON key of the prompt, read alone; by default prompt, text or the like", change="resume")
    prompt_format: str | None = _text(None, "text", "the prompt as text with columns in braces, such as '{question} {choices}'", change="resume")
    chat_template: bool = _text(False, "bool", "put each prompt into the model's chat template, as the user's message")
    chat_template_kwargs: dict[str, Any] = _text({}, "table", "arguments for the chat template, such as enable_thinking=false", needs=_with("chat_template"))
    template_date: str | None = _text(None, "text", "the date for a chat template that prints one; by default the day that the run starts")
    group_size: int = _text(8, "int", "completions of each prompt (grpo, rloo)", low=2, high=2**20, needs=_GROUPS)
    reward: Named | tuple[Named, ...] | None = _text(None, "callable", "module:function(prompts, completions, columns by name) that returns one float each, or a text classifier's name or folder; or several", change="resume", several=True)
    reward_weights: tuple[float, ...] = _text((), "floats", "a weight for each reward; by default 1", change="resume")
    reward_label: str | None = _text(None, "text", "the classifier's label whose probability is the reward", change="resume")
    max_new_tokens: int = _text(24, "int", "longest completion, in tokens", change="resume", low=1, high=2**20)
    temperature: float = _text(1.0, "float", "divides the logits, in sampling and training alike", low=0.01, high=100)
    reference_kl_coef: float = _text(0.02, "float", "cost of each nat of KL from the starting model; grpo and rloo start from 0", change="resume", low=0)
    reference_kl_target: float | None = _text(None, "float", "adapt that coefficient towards this KL, in nats a completion", change="resume", above=0)
    lora_rank: int = _text(0, "int", "train LoRA adapters of this rank; 0 trains all weights", low=0, high=4096)
    micro_batch_size: int = _text(16, "int", "completions that a shard trains on or scores at once; it bounds the RAM", change="resume", low=1, high=2**20)
    decode_batch_size: int = _text(64, "int", "prompts that a shard decodes at once; it bounds the key-value cache", change="resume", low=1, high=2**20)
    logged_samples: int = _text(8, "int", "completions of each iteration written to samples.jsonl", change="resume", low=0, high=2**20)
    text_rules: int = _text(1, "int", "how prompts, adapters and completions are read: a new run takes 2, and a run of version 0.1.0 keeps 1", low=1, high=2)
    trust_remote_code: bool = _text(False, "bool", "run the Python code that comes with the model or classifier")

    batch_schedule: str | None = _resizing(None, "schedule", "batch sizes by env step, such as 0:256,50000:1024", change="resume")
    batch_auto: bool = _resizing(False, "bool", "follow the gradient noise scale; lr_schedule is then adaptive unless given", task="gym")
    batch_min: int = _resizing(64, "int", "smallest size that batch_auto picks", change="resume", low=1, high=2**24, needs=_with("batch_auto"))
    batch_max: int = _resizing(8192, "int", "largest size that batch_auto picks", change="resume", low=1, high=2**24, needs=_with("batch_auto"))
    batch_overhead: float = _resizing(512.0, "float", "r in batch_auto's target √(r × noise scale): a step's fixed cost, in samples", change="resume", above=0, needs=_with("batch_auto"))
    batch_scaling: str = _resizing("none", "choice", "invariant also scales the rollout, step size and decays with the batch", choices=("none", "invariant"))
    reference_batch_size: int | None = _resizing(None, "int", "size for which the other values are given; by default the starting size", low=1, high=2**24, needs=_INVARIANT)
    replay_changes: str | None = _resizing(None, "path", "run folder or changes.jsonl whose live changes this run repeats")

    replay_iterations: int = _reuse(1, "int", "train on this many latest rollouts, which are then shorter unless rollout_steps is given", low=1, high=1024, task="gym")
    prioritized: bool = _reuse(False, "bool", "draw replayed steps by the size of their advantage", needs=_REPLAY)
    staleness: int = _reuse(0, "int", "collect with the policy of this many iterations ago", low=0, high=1024)
    prefetch: int = _reuse(0, "int", "minibatches gathered ahead on a thread", change="resume", low=0, high=64)

    eval_every: int | None = _output(None, "int", "env steps between evaluations, which pick the best policy", change="resume", low=1)
    eval_episodes: int = _output(10, "int", "episodes in each evaluation", change="resume", low=1, high=10**6, task="gym", needs=_with("eval_every"))
    eval_max_steps: int = _output(108_000, "int", "steps after which an evaluation episode is cut off", change="resume", low=1, high=10**15, task="gym", needs=_with("eval_every"))
    eval_env: Named | None = _output(None, "callable", "the environment that evaluations play, if it is not env", change="resume", task="gym", builds="environment")
    eval_env_kwargs: dict[str, Any] = _output({}, "table", "its keyword arguments; without eval_env they are laid over env_kwargs", change="resume", task="gym", builds="environment")
    tensorboard: bool = _output(True, "bool", "write TensorBoard events into the run folder", change="resume")
    sinks: tuple[Named, ...] = _output((), "callables", "other trackers: wandb, mlflow or module:factory(folder, options)", change="resume")
    verbose: bool = _output(False, "bool", "print each epoch's mean losses as a table", change="resume")
    quiet: bool = _output(False, "bool", "print warnings and errors only", change="resume")

    backend: str = _machine("auto", "choice", "auto takes fused where it applies", change="resume", choices=("auto", "fused", "torch"))
    reduce: str = _machine("ordered", "choice", "native uses the library's Allreduce and gives up equal bits", change="resume", choices=("ordered", "native"))
    vector: str = _machine("auto", "choice", "how environments are stepped; auto compiles them where it can", choices=("auto", "compiled", "sync", "native", "envpool", "pettingzoo", "tensors"), task="gym", builds="environment")
    device: str = _machine("cpu", "choice", "cuda gives each rank a GPU by its local rank", change="resume", choices=("cpu", "cuda"), fused=False)
    threads: int = _machine(1, "int", "compute threads of each rank; it changes the bits", change="resume", low=1, high=1024)
    precision: str = _machine("fp32", "choice", "arithmetic of the network", change="resume", choices=("fp32", "bf16"), fused=False)
    timeout: float | None = _machine(None, "float", "seconds a rank may be stuck; by default 1800 with several ranks, no limit with one", change="resume", above=0)

    @property
    def epoch_steps(self) -> int:
        """The env steps that an epoch covers."""
        return self.num_envs * self.rollout_steps * self.replay_iterations

    @property
    def has_ewma(self) -> bool:
        return self.algo.endswith("ewma")

    @property
    def has_auxiliary_phase(self) -> bool:
        return self.algo.startswith("ppg")

    @property
    def has_groups(self) -> bool:
        return self.algo in ("grpo", "rloo")

    @property
    def completions_a_prompt(self) -> int:
        return self.group_size if self.has_groups else 1

    @property
    def has_reference(self) -> bool:
        return not self.has_groups or self.reference_kl_coef > 0

    @property
    def has_log_std(self) -> bool:
        return self.distribution in ("gaussian", "tanh")

    @property
    def has_user_distribution(self) -> bool:
        return self.distribution not in OPTIONS["distribution"].choices

    @property
    def has_own_optimizer(self) -> bool:
        return self.optimizer not in ("adam", "soap")

    @property
    def has_loss_hook(self) -> bool:
        return not (self.extra_loss is self.policy_loss is self.value_loss is None)

    @property
    def has_rollout_hook(self) -> bool:
        return self.extra_reward is not None or self.advantages is not None

    @property
    def step_info_keys(self) -> tuple[str, ...]:
        """Those that are kept at every step, which only a hook can read."""
        return self.info_keys if self.has_rollout_hook else ()

    def is_set(self, name: str) -> bool:
        """Whether the option differs from its default."""
        return bool(getattr(self, name) != getattr(_DEFAULTS, name))

    def inert_options(self) -> dict[str, str]:
        """Each option that has no effect in this run, with what it lacks."""
        needs = {name: option.needs for name, option in OPTIONS.items() if option.needs}
        return {name: need.what for name, need in needs.items() if not need.is_met(self)}
# fmt: on


_DEFAULTS = Config()
OPTIONS: dict[str, Option] = {item.name: item.metadata["option"] for item in fields(Config)}
LIVE_OPTIONS = tuple(name for name, o in OPTIONS.items() if o.change in ("epoch", "iteration"))
HOOKS = ("extra_reward", "advantages", "extra_loss", "policy_loss", "value_loss")
LIMITS = {name for name, option in OPTIONS.items() if option.group == "Limits"}
# These say how one job is started, so they are no part of what defines a run.
LOCATION_OPTIONS = (
    "out",
    "config",
    "resume",
    "scratch",
    "overwrite",
    "force",
    "allow_unused",
    "trust",
)
