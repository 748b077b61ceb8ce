"""Training in a simulator of tensors, and the rest of a day with one."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError, evaluate_policy, export, load_policy
from ppo_mpi.errors import TrainingError
from tests.support.gpu import simulated_gpu
from tests.support.runs import (
    assert_same_on_one_rank,
    assert_same_run,
    rows,
    summary,
    then_stop,
    tiny,
)
from tests.support.simulators import Points, SavedPoints, Stairs

SHORT = {"num_envs": 16, "rollout_steps": 8, "batch_size": 32, "epochs": 2, "total_steps": 512}
SHORT |= {"quiet": True}


def stop_in(epoch):
    return then_stop(lambda *_: None, epoch)


def test_the_default_recipe_learns_and_its_policy_is_scored_and_exported(capsys):
    trainer = Trainer(Points, total_steps=40_000, eval_every=20_000, out="run", quiet=True)
    last = trainer.fit()
    assert (last["vector"], last["backend"], last["shards"]) == ("tensors", "fused", 1)
    assert (trainer.obs_keys, trainer.critic_keys) == (("actor",), ("critic",))
    # Standing still earns about 5 of 20.
    assert last["episode_return"] > 12
    assert last["eval_return"] > 14
    found = evaluate_policy("run", 30)
    assert found["mean_return"] > 14
    assert set(found["lengths"]) <= set(range(1, 21))
    assert len(set(found["returns"])) == 30
    assert evaluate_policy("run", 30) == found
    assert export.main(["run", "--onnx", "policy.onnx"]) == 0
    groups, session = Points(5).get_observations(), onnxruntime.InferenceSession("policy.onnx")
    (port,) = session.get_inputs()
    (actions,) = session.run(None, {port.name: groups["actor"].numpy().copy()})
    assert actions == pytest.approx(load_policy("run").predict(groups), abs=1e-5)
    assert abs(actions).max() > 1
    assert "warning" not in capsys.readouterr().err


def test_advantages_at_a_time_out_equal_a_hand_worked_case():
    """V(step) = 10 × step, γ = λ = 1/2. A time-out takes the value of the step's own observation.

    At the third step δ is 3 + 15 − 30 = −12 after a time-out, and 3 − 30 = −27 after a fall. Before
    it, δ is 1 + 10 − 10 = 1 and 2 + 15 − 20 = −3. The fourth step begins again, with δ = 1.
    """
    batches = []

    def keep(batch, outputs):
        batches.append(
            sorted(zip(batch["value"].tolist(), batch["advantage"].tolist(), strict=True))
        )
        return {}

    sizes = {"num_envs": 2, "rollout_steps": 4, "batch_size": 8, "total_steps": 8, "epochs": 1}
    rates = {"gamma": 0.5, "gae_lambda": 0.5, "normalize_advantage": False, "hidden": ()}
    trainer = tiny("run", env=Stairs, extra_loss=keep, **sizes, **rates)
    trainer.model.value_head.weight.data.fill_(10)
    trainer.fit()
    timed_out = [(10, 1 - 6 / 4), (20, -3 - 12 / 4), (30, -12), (10, 1)]
    fallen = [(10, 1 - 9.75 / 4), (20, -3 - 27 / 4), (30, -27), (10, 1)]
    assert batches[0] == sorted(timed_out + fallen)
    assert rows("run", "metrics")[0]["episode_return"] == 6


def test_hooks_get_each_step_though_the_simulator_uses_its_buffers_again():
    means = []

    def check(rollout):
        cost, goes_on = rollout["info"]["cost"], ~(rollout["terminated"] | rollout["truncated"])
        assert rollout["reward"] == pytest.approx(np.exp(-cost), rel=1e-5)
        state, moves = rollout["obs"]["critic"], rollout["action"].clip(-2, 2)
        reached = state[..., :2] + 0.3 * moves + 0.1 * state[..., 2:]
        assert np.linalg.norm(reached, axis=-1) == pytest.approx(cost, abs=1e-5)
        assert reached[goes_on] == pytest.approx(rollout["next_obs"]["actor"][goes_on], abs=1e-5)
        assert abs(rollout["action"]).max() > 2
        means.append(cost.mean())
        return {}

    Trainer(Points, out="run", extra_reward=check, info_keys="cost", log_std=1, **SHORT).fit()
    logged = rows("run", "metrics")
    assert [row["Metrics/distance"] for row in logged] == pytest.approx(means)
    assert [row["steps"] for row in logged] == [4.5, 12.5, 20.5, 28.5]
    assert logged[-1]["cost"] > 0


def test_episodes_are_staggered_and_those_that_this_cuts_short_are_not_reported():
    ends, falls = [], []

    def keep(rollout):
        falls.append(rollout["terminated"].sum())
        ends.append(rollout["truncated"][::2])
        return {}

    options = SHORT | {"num_envs": 64, "total_steps": 512}
    Trainer(Stairs, out="run", extra_reward=keep, **options).fit()
    assert set(ends[0].argmax(axis=1)) == {0, 1, 2}
    (row,) = rows("run", "metrics")
    # A first episode that ends before its third step has been cut short.
    cut = np.count_nonzero(ends[0].argmax(axis=1) < 2)
    assert row["episodes"] == falls[0] + ends[0].sum() - cut


FEATURES = [
    {},
    {"backend": "torch"},
    {"recurrent": "gru", "chunk_steps": 5, "batch_size": 40},
    {"replay_iterations": 2},
    {"algo": "ppg", "phase_iterations": 2, "aux_epochs": 1},
    {"batch_schedule": "0:32,200:64", "schedule": {"num_envs": "0:16,128:16,129:24"}, "shards": 2},
]


@pytest.mark.parametrize("options", FEATURES, ids=str)
def test_a_simulator_with_a_state_dict_resumes_exactly(options):
    Trainer(SavedPoints, out="whole", **SHORT | options).fit()
    Trainer(SavedPoints, out="parts", **SHORT | options).fit(stop_in(3))
    Trainer(resume="parts").fit()
    assert_same_run("whole", "parts")


def test_any_other_keeps_the_learners_state_its_calls_and_its_counter(capsys):
    made = []

    def simulator(num_envs):
        made.append(Points(num_envs))
        return made[-1]

    first = Trainer(simulator, out="run", vector="tensors", **SHORT)
    first.call_envs("set_drift", 0.5)
    first.fit(stop_in(3))
    stopped = Trainer(resume="run", env=simulator, out="copy")
    stopped.stop()
    stopped.fit()
    before, after = (load_file(f"{run}/policy.safetensors") for run in ("run", "copy"))
    assert all(np.array_equal(before[name], after[name]) for name in before)
    capsys.readouterr()
    Trainer(resume="run", env=simulator).fit()
    assert capsys.readouterr().err.count("the simulator has no state_dict") == 1
    assert [row["steps"] for row in rows("run", "metrics")] == [4.5, 12.5, 20.5, 28.5]
    assert [(env.drift, env.is_closed) for env in made] == [(0.5, True)] * 3


@pytest.mark.mpi(min_size=3, max_size=3)
def test_each_rank_has_a_simulator_seeded_apart_and_one_rank_repeats_them(comm, shared_path):
    starts = []

    def one_seed_for_all(num_envs):
        torch.manual_seed(0)
        env = SavedPoints(num_envs)
        env.reset = lambda: starts.append(env.state.normal_().sum().item())
        return env

    def train(out, comm):
        own = {"shards": 3} if comm.size == 1 else {}
        Trainer(one_seed_for_all, out=out, comm=comm, eval_every=256, **SHORT, **own).fit()

    assert_same_on_one_rank(comm, shared_path, train)
    assert summary(shared_path / "all")["shards"] == 3
    assert len(set(comm.allgather(starts[0]))) == 3


@pytest.mark.mpi(min_size=3, max_size=3)
def test_ranks_may_each_bring_a_built_simulator(comm, shared_path):
    env, options = Points(16), {k: v for k, v in SHORT.items() if k != "num_envs"}
    Trainer(env, out=shared_path / "run", **options).fit()
    assert rows(shared_path / "run", "metrics")[0]["num_envs"] == 48
    assert not env.is_closed
    assert len(set(comm.allgather(env.state.sum().item()))) == 3


@pytest.mark.mpi(min_size=3, max_size=3)
def test_built_simulators_resume_on_another_number_of_ranks(comm, shared_path):
    run = shared_path / "run"
    if comm.rank == 0:
        Trainer(Points(16), out=run, comm=False, **SHORT).fit(stop_in(2))
    comm.Barrier()
    trainer = Trainer(Points(16), resume=run, shards=3)
    trainer.fit()
    assert trainer.num_envs == 48
    assert [row["num_envs"] for row in rows(run, "metrics")] == [16, 48]
    comm.Barrier()
    if comm.rank == 0:
        Trainer(Points(16), resume=run, shards=1, total_steps=640, comm=False).fit()
        assert [row["num_envs"] for row in rows(run, "metrics")] == [16, 48, 16]
        with pytest.raises(UsageError, match="has 8 environments, and the run's simulator had 16"):
            Trainer(Points(8), resume=run, total_steps=768, comm=False).fit()


@pytest.mark.mpi(min_size=3, max_size=3)
def test_built_simulators_of_unlike_sizes_are_refused(comm, shared_path):
    with pytest.raises(UsageError, match="differ in size, from 8 to 24"):
        Trainer(Points(8 + 8 * comm.rank), out=shared_path / "run", quiet=True).fit()


def test_a_built_simulator_is_scored_on_whole_episodes():
    env = Stairs(2)
    Trainer(env, out="run", total_steps=10, quiet=True).fit()
    env.episode_length_buf[:] = torch.tensor([1, 0])
    assert evaluate_policy("run", 5, env=env)["returns"] == [6] * 5
    assert evaluate_policy("run", 2, env=Stairs(2), max_steps=2)["returns"] == [3, 3]
    assert evaluate_policy("run", 5, env=Stairs(2), max_steps=2)["returns"] == [3] * 5
    env.episode_length_buf[:] = torch.tensor([1, 2])
    assert evaluate_policy("run", 2, env=env, max_steps=1)["returns"] == [1, 1]


def test_each_environment_may_have_a_time_limit_of_its_own():
    env = Points(2, drift=0)
    env.max_episode_length = torch.tensor([2, 3])
    Trainer(env, out="run", total_steps=64, quiet=True).fit()
    assert evaluate_policy("run", 4, env=env)["lengths"] == [2, 3, 2, 3]


@pytest.mark.parametrize("limits", [(3, [3, 3], torch.full((2, 1), 3)), (None, np.inf)])
def test_forms_of_one_time_limit_train_alike(limits):
    for number, limit in enumerate(limits):
        env = Stairs(2)
        env.max_episode_length = limit
        Trainer(env, out=f"run{number}", total_steps=24, quiet=True).fit()
        assert rows(f"run{number}", "epochs") == rows("run0", "epochs")


def test_an_endless_environment_leaves_the_others_their_stagger():
    env, clocks = Points(8), []
    env.max_episode_length, step = torch.tensor([np.inf] + [1000] * 7), env.step
    env.step = lambda actions: (clocks.append(env.episode_length_buf.tolist()), step(actions))[1]
    Trainer(env, total_steps=64, quiet=True).fit()
    assert clocks[0][0] == 0
    assert len(set(clocks[0][1:])) > 3


def test_an_endless_environment_does_not_cut_short_the_wait_for_another():
    Trainer(Stairs(2), out="run", total_steps=10, quiet=True).fit()
    env = Stairs(2)
    env.max_episode_length = torch.tensor([3, 10**9])
    assert evaluate_policy("run", 4, env=env, max_steps=1)["returns"] == [1, 1, 1, 3]


def test_a_task_with_no_end_is_scored_in_stretches(capsys):
    Trainer(Points, out="run", **SHORT).fit()
    env = Points(2, drift=0)
    env.max_episode_length, step = 10**9, env.step
    env.step = lambda actions: (step(actions)[0], torch.ones(2), torch.zeros(2), {})
    assert evaluate_policy("run", 5, env=env, max_steps=4)["returns"] == [4] * 5
    assert capsys.readouterr().err.count("begins where it stands") == 1


def test_logged_terms_keep_their_numbers_and_take_no_column_of_the_run():
    env = Points(16)
    logged, step = {"off": 99, 1: 2.0, "mean_x": 7, "some": torch.tensor([1, torch.nan])}, env.step
    env.step = lambda actions: (*step(actions)[:3], {"log": logged, "episode": None})
    hooks = {
        "extra_reward": lambda r: {"off": 0 * r["reward"] + 0.5},
        "advantages": lambda r: (r["reward"], r["reward"], {"x": 0 * r["reward"]}),
    }
    last = Trainer(env, **SHORT, **hooks).fit()
    names = "off", "log/off", "1", "mean_x", "log/mean_x", "some"
    assert [last[name] for name in names] == [0.5, 99, 2, 0, 7, 1]


def test_a_warm_start_inherits_a_critic_without_its_group():
    Trainer(Points, out="first", critic_keys=(), **SHORT).fit()
    trainer = Trainer(Points, warm_start="first", obs_keys="actor", **SHORT)
    trainer.fit()
    assert trainer.critic_keys == ()


def test_a_held_out_simulator_scores_the_run():
    options = SHORT | {"total_steps": 128, "eval_env_kwargs": {"drift": 100.0}}
    assert Trainer(Points, out="run", **options).fit()["eval_return"] < 0.1
    assert evaluate_policy("run", training_env=True)["mean_return"] > 2


@pytest.mark.parametrize(
    ("groups", "given", "keys"),
    [
        (("policy", "critic"), {}, (("policy",), ("critic",))),
        (("policy", "camera"), {}, (("policy",), ())),
        (("joints",), {}, (("joints",), ())),
        (("actor", "critic"), {"critic_keys": "none"}, (("actor",), ())),
        (("actor", "critic"), {"networks": "shared"}, (("actor",), ())),
        (("actor", "critic"), {"obs_keys": "critic"}, (("critic",), ())),
        (("a", "b"), {"obs_keys": "a", "critic_keys": "b"}, (("a",), ("b",))),
    ],
)
def test_the_groups_that_policy_and_critic_read(groups, given, keys):
    trainer = Trainer(Points, env_kwargs={"groups": groups}, out="run", **SHORT | given)
    trainer.fit(stop_in(1))
    assert (trainer.obs_keys, trainer.critic_keys) == keys
    widths = dict(zip(groups, (2, 4), strict=False))
    assert trainer.model.trunk.encoder.vector[0].in_features == widths[keys[0][0]]
    assert len(trainer.model.obs_mean) == sum(widths[name] for own in keys for name in own)


def test_a_warm_start_keeps_a_critic_that_had_no_group_of_its_own():
    Trainer(Points, critic_keys="none", out="first", **SHORT).fit(stop_in(1))
    trainer = Trainer(Points, warm_start="first", **SHORT)
    trainer.fit(stop_in(1))
    assert trainer.critic_keys == ()


def test_the_recipe_scales_with_the_environments():
    found = []
    for given in {}, {"num_envs": 4096, "optimizer": "adam"}:
        trainer = Trainer(Points, quiet=True, **given)
        trainer.stop()
        trainer.fit()
        names = "num_envs", "rollout_steps", "batch_size", "total_steps", "lr"
        found.append([getattr(trainer, name) for name in names])
    assert found == [[256, 16, 256, 1_536_000, 2e-3], [4096, 16, 4096, 24_576_000, 1e-3]]


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (512, 512, 512)),
        ({"reference_batch_size": 256}, (512, 256, 256)),
        ({"batch_schedule": "0:256,100000:512"}, (512, 256, 256)),
    ],
)
def test_the_recipes_batch_does_not_set_off_invariant_scaling(given, sizes):
    trainer = Trainer(Points, num_envs=512, batch_scaling="invariant", quiet=True, **given)
    trainer.fit(stop_in(1))
    assert (trainer.num_envs, trainer.batch_size, trainer.reference_batch_size) == sizes


def test_a_budget_under_one_step_of_a_built_simulator_is_refused():
    with pytest.raises(UsageError, match=r"less than one step .*num_envs=512"):
        Trainer(Points(512), total_steps=500).fit()


def test_a_logged_term_is_averaged_over_the_steps_at_which_it_is_a_number():
    class Sparse(Points):
        def step(self, actions):
            *result, _ = super().step(actions)
            late = self.common_step_counter if self.common_step_counter > 12 else torch.nan
            return *result, {"episode": {"late": torch.tensor(late), "lr": 3}}

    Trainer(Sparse, out="run", **SHORT).fit()
    assert [row["late"] for row in rows("run", "metrics")] == [None, 14.5, 20.5, 28.5]
    assert rows("run", "metrics")[0]["log/lr"] == 3


class Broken(Points):
    def step(self, actions):
        groups, *rest = super().step(actions)
        if self.common_step_counter == 3:
            self.state[2345, 3] = torch.nan
        return groups, *rest


def test_a_value_that_is_not_finite_names_its_environment_among_4096():
    message = r"Environment 2345 of .* nan in observation\['critic'\]\[3\] at its step 3\."
    with pytest.raises(TrainingError, match=message):
        Trainer(Broken, num_envs=4096, quiet=True).fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs_keys": "policy"}, "group 'policy', but the simulator has: actor, critic"),
        ({"critic_keys": "state"}, "group 'state', but the simulator has: actor, critic"),
        (
            {"env_kwargs": {"groups": ("a", "b")}},
            r"no group named policy or actor, only \['a', 'b'\]",
        ),
        ({"env_kwargs": {"wind": 1}}, "unexpected keyword argument 'wind'"),
        ({"frame_stack": 2, "vector": "tensors"}, "frame_stack is not for a simulator"),
        ({"vector": "sync"}, "vector"),
        ({"env": Points(4)}, "num_envs must be 4, not 16"),
        ({"env": Points(8), "shards": 2}, "is one simulator, and this rank has several"),
        ({"env": Points(16), "eval_every": 100}, "that takes making another"),
        ({"eval_env": Stairs}, "eval_env: obs_keys names the group 'actor'"),
        ({"env": "Mjlab-Cartpole-Swingup"}, "mjlab:Mjlab-Cartpole-Swingup"),
        ({"eval_env": "CartPole-v1"}, "eval_env=CartPole-v1 is no simulator"),
        ({"env": "mjlab:Mjlab-Cartpole-Swingup"}, "scripts/setup mjlab"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_there_is_a_folder(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        Trainer(out="run", **{"env": Points} | SHORT | options).fit()
    assert not (tmp_path / "run").exists()


def test_a_step_in_another_form_is_refused():
    class Flat(Points):
        def step(self, actions):
            return super().step(actions)[:3]

    with pytest.raises(UsageError, match=r"rewards and dones as tensors of \[16\]"):
        Trainer(Flat, **SHORT).fit()


def test_a_simulator_on_another_device_is_refused_at_the_start():
    with simulated_gpu():
        with pytest.raises(UsageError, match=r"is on cuda, and rank 0 trains on cpu\. Pass"):
            Trainer(partial(Points, device="cuda"), **SHORT).fit()
        with pytest.raises(UsageError, match="is on cpu, and rank 0 trains on cuda:0"):
            Trainer(Points, device="cuda", **SHORT).fit()


def test_a_simulator_that_names_no_device_is_on_that_of_its_observations():
    with simulated_gpu():
        env = Points(16, "cuda")
        del env.device
        assert Trainer(env, device="cuda", **SHORT).fit()["env_steps"] == 512


def test_a_run_on_a_gpu_may_be_scored_on_the_cpu():
    with simulated_gpu():
        trainer = Trainer(Points(16, "cuda"), eval_env=Points(4), device="cuda", **SHORT)
        assert trainer.fit()["eval_return"] > 0


def test_evaluations_leave_the_gpus_generator_where_training_had_it(monkeypatch):
    generator, draws = torch.Generator(), []

    def draw(rollout):
        draws.append(torch.rand(1, generator=generator).item())
        return {}

    with simulated_gpu(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "default_generators", (generator,))
        patch.setattr(torch.cuda, "manual_seed", generator.manual_seed)
        options = SHORT | {"device": "cuda", "eval_every": 128, "extra_reward": draw}
        Trainer(partial(Points, device="cuda"), **options).fit()
    assert len(set(draws)) == len(draws) == 4


def transfers(**options):
    """Of the third iteration: the bytes of each wait for the device, and of each upload."""
    options = SHORT | {"num_envs": 64, "device": "cuda", "snapshots": False} | options
    options["total_steps"] = 4 * options["num_envs"] * options["rollout_steps"]
    with simulated_gpu() as gpu:
        for _, row in Trainer(partial(Points, device="cuda"), **options).fitter():
            if row["epoch"] == 2 * options["epochs"]:
                gpu.forget()
            if row["epoch"] == 3 * options["epochs"]:
                counted = list(gpu.waits), list(gpu.uploads)
    return counted


@pytest.mark.parametrize("options", [{}, {"optimizer": "adam"}, {"recurrent": "gru"}], ids=str)
def test_on_a_gpu_no_step_waits_and_no_observation_leaves(options):
    few = transfers(rollout_steps=16, batch_size=512, **options)
    waits, uploads = transfers(rollout_steps=32, batch_size=256, **options)
    # One wait is for a copy of the best policy, and so comes only now and then.
    assert len(waits) <= min(len(few[0]) + 1, 10)
    assert len(uploads) == len(few[1])
    if "recurrent" not in options:  # a step has 6 observed values, and 5 figures come back
        assert max(waits) < 6 * 4 * 64 * 32


@pytest.mark.parametrize("options", FEATURES[1:5], ids=str)
def test_a_gpu_trains_as_the_cpu_does(options):
    options = SHORT | {"backend": "torch", "total_steps": 256, "eval_every": 256} | options
    options["optimizer"] = "adam"  # SOAP's first bases turn on rounding
    Trainer(SavedPoints, out="cpu", **options).fit()
    with simulated_gpu():
        on_gpu = {"device": "cuda", "env_kwargs": {"device": "cuda"}}
        Trainer(SavedPoints, out="gpu", **options, **on_gpu).fit(stop_in(1))
        Trainer(resume="gpu").fit()
    for name in "metrics", "epochs":
        for cpu, gpu in zip(rows("cpu", name), rows("gpu", name), strict=True):
            compared = {k: v for k, v in cpu.items() if not ("time" in k or "second" in k)}
            for key, value in compared.items():
                close = pytest.approx(value, 1e-3, 1e-5) if isinstance(value, float) else value
                assert gpu[key] == close, key
