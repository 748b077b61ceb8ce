"""Small simulators with the interface of rsl_rl's VecEnv."""

import torch


class Points:
    """Each environment steers a point to the origin, in a wind that only the critic is told of.

    As real simulators do, it writes every step's results into the same tensors, and never waits.
    """

    num_actions, max_episode_length = 2, 20

    def __init__(self, num_envs, device="cpu", groups=("actor", "critic"), drift=0.1):
        self.num_envs, self.device, self.drift, self.cfg = num_envs, device, drift, {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        # The place, and then the wind.
        self.state = torch.randn(num_envs, 4, device=device)
        self.groups = dict(zip(groups, (self.state[:, :2], self.state), strict=False))
        self.results = torch.zeros(3, num_envs, device=device)
        self.common_step_counter, self.is_closed = 0, False

    def get_observations(self):
        return self.groups

    def step(self, actions):
        state, (reward, done, distance) = self.state, self.results
        state[:, :2] += 0.3 * actions.clamp_(-2, 2) + self.drift * state[:, 2:]
        self.episode_length_buf += 1
        self.common_step_counter += 1
        distance.copy_(state[:, :2].norm(dim=1))
        reward.copy_((-distance).exp())
        time_outs = self.episode_length_buf >= self.max_episode_length
        ended = time_outs | (distance > 3)
        done.copy_(ended)
        state.copy_(torch.where(ended[:, None], torch.randn_like(state), state))
        self.episode_length_buf *= ~ended
        logged = {"/Metrics/distance": distance, "steps": self.common_step_counter}
        return self.groups, reward, done, {"time_outs": time_outs, "log": logged, "cost": distance}

    def set_drift(self, drift):
        self.drift = drift

    def close(self):
        self.is_closed = True


class SavedPoints(Points):
    def state_dict(self):
        return {"state": self.state, "elapsed": self.episode_length_buf}

    def load_state_dict(self, saved):
        self.state.copy_(saved["state"])
        self.episode_length_buf.copy_(saved["elapsed"])


class Stairs:
    """It shows the step 1, 2 or 3 that it is on, and pays that. After the third, even environments
    run out of time, and odd ones fall.
    """

    num_actions, max_episode_length, device = 1, 3, "cpu"

    def __init__(self, num_envs):
        self.num_envs, self.episode_length_buf = num_envs, torch.zeros(num_envs, dtype=torch.long)

    def get_observations(self):
        return {"policy": self.episode_length_buf[:, None] + 1.0}

    def step(self, actions):
        self.episode_length_buf += 1
        reward, done = self.episode_length_buf.float(), self.episode_length_buf == 3
        self.episode_length_buf %= 3
        time_outs = done & (torch.arange(self.num_envs) % 2 == 0)
        return self.get_observations(), reward, done.long(), {"time_outs": time_outs}
