"""These need mjlab, and so a venv of their own and some minutes: `scripts/mjlab test`."""

from dataclasses import asdict

import onnxruntime
import pytest
import torch

from ppo_mpi import Trainer, UsageError, evaluate_policy, export, load_policy
from ppo_mpi.tasks.tensors.mjlab import make
from tests.support.jobs import ROOT, command

CARTPOLE, GO1 = "Mjlab-Cartpole-Swingup", "Mjlab-Velocity-Flat-Unitree-Go1"


def test_a_checkpoint_of_rsl_rl_starts_a_run_with_its_actions_and_values():
    from mjlab.rl import MjlabOnPolicyRunner

    env = make(CARTPOLE, 16)
    from mjlab.tasks.registry import load_rl_cfg

    agent = load_rl_cfg(CARTPOLE)
    agent.actor.obs_normalization = agent.critic.obs_normalization = True
    agent.upload_model = False
    runner = MjlabOnPolicyRunner(env, asdict(agent), None, "cpu")
    runner.learn(3)
    runner.save("model.pt")
    Trainer(f"mjlab:{CARTPOLE}", warm_start="model.pt", num_envs=16).save_policy(
        "start.safetensors"
    )
    groups, policy = env.get_observations(), load_policy("start.safetensors")
    with torch.no_grad():
        actions, values = runner.alg.actor(groups).numpy(), runner.alg.critic(groups).numpy()
    assert policy.predict(groups) == pytest.approx(actions, abs=1e-5)
    assert policy.value(groups) == pytest.approx(values[:, 0], abs=1e-5)


def test_env_kwargs_change_the_task_and_wrong_names_are_refused():
    changes = {"episode_length_s": 0.5, "rewards.smooth_reward.weight": 0.0}
    options = {"num_envs": 8, "total_steps": 1024, "eval_every": 1024}
    last = Trainer(f"mjlab:{CARTPOLE}", env_kwargs=changes, out="run", **options).fit()
    assert (last["episode_length"], last["episode_return"], last["eval_return"]) == (10, 0, 0)
    assert evaluate_policy("run", 3)["lengths"] == [10] * 3
    with pytest.raises(UsageError, match=r"no 'smooth_rewards'. Did you mean .?smooth_reward"):
        Trainer(f"mjlab:{CARTPOLE}", env_kwargs={"rewards.smooth_rewards.weight": 1}).fit()
    with pytest.raises(UsageError, match=f"Did you mean .?{CARTPOLE}"):
        Trainer("mjlab:Mjlab-Cartpole-Swing").fit()


def test_go1_learns_on_two_ranks_resumes_on_one_and_is_exported():
    Trainer(f"mjlab:{GO1}").save_policy("start.safetensors")
    flags = ["--env", f"mjlab:{GO1}", "--num-envs", "64", "--total-steps", "262144", "--out", "run"]
    # Without the tests' start-up file, which hides SciPy.
    command("train", *flags, ranks=2, timeout=3600, env={"PYTHONPATH": str(ROOT)})
    # The first episodes to end in training are the falls, so its returns would rise by themselves.
    before, after = (
        evaluate_policy(path, 32, max_steps=200, stochastic=True)["interval"]
        for path in ("start.safetensors", "run")
    )
    print(f"95% intervals of the return over 200 steps: {before}, and then {after}")
    assert after[0] > before[1]
    resumed = Trainer(resume="run", total_steps=264192).fit()
    assert (resumed["env_steps"], resumed["ranks"], resumed["shards"]) == (264192, 1, 2)
    assert export.main(["run", "--onnx", "go1.onnx"]) == 0
    groups, session = make(GO1, 4).get_observations(), onnxruntime.InferenceSession("go1.onnx")
    (actions,) = session.run(None, {session.get_inputs()[0].name: groups["actor"].numpy()})
    assert actions == pytest.approx(load_policy("run").predict(groups), abs=1e-5)
