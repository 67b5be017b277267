"""What people's own games of several agents do, and the right result of each."""

import json

import own_probes
import pytest
import torch
from support import (
    charts,
    load,
    train,
)
from test_probes import learn

import solorl
from algos import mappo


def test_no_agent_loses_a_move_or_a_reward(monkeypatch):
    rollouts, collect = [], mappo.collect
    monkeypatch.setattr(mappo, "collect", lambda *given: rollouts.append(collect(*given)) or rollouts[-1])
    result = learn(mappo, env_id="own_probes:Bench", max_episode_steps=None, eval_episodes=2)
    seen = rollouts[-1][0]
    start = int(seen.obs[:, 0, 0, 0].nonzero()[0])
    episode = solorl.map_fields(lambda field: field[start : start + 5, 0], seen)
    assert episode.present.T.tolist() == [[1] * 5, [1] * 5, [1, 0, 0, 0, 1]]
    assert episode.waiting[:, 2].tolist() == [0, 1, 1, 1, 0] and episode.state["map"].dtype == torch.uint8
    assert episode.terminated.T.tolist() == [[0, 0, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 0, 0, 1]]
    assert result.evaluation.agents == {"steady": [5, 5], "phoenix": [5, 5], "reserve": [3, 3]}
    assert charts(result.run_dir)["agents/reserve/episodic_return"][-1][1] == 3
    assert json.loads((result.run_dir / "eval.json").read_bytes())["agents"]["reserve"] == [3, 3]


def test_zero_sum_game_gives_each_agents_return(capsys):
    result = train(mappo, env_id="pettingzoo.classic.rps_v2", max_episode_steps=None, total_timesteps=64)
    first, second = result.evaluation.agents.values()
    assert first == [-value for value in second] and "Mean return of player_1" in capsys.readouterr().out


def test_zero_sum_game_is_not_ended_for_lack_of_progress(capsys):
    settings = {"max_episode_steps": None, "patience": 1, "eval_interval": 64}
    result = train(mappo, env_id="pettingzoo.classic.rps_v2", **settings)
    assert load(result.run_dir / "model.pt")["step"] == 256 and capsys.readouterr().err.count("returns cancel") == 1


def test_only_agent_at_play_can_respawn_while_another_sits_out():
    class Duo(own_probes.Bench):
        possible_agents = ("phoenix", "reserve")

        def step(self, actions):
            *outcome, infos = super().step(actions)
            self.agents = [] if self.time == 5 else ["phoenix", "reserve"][: 1 + (self.time == 4)]
            return *outcome, infos

    assert train(mappo, env=Duo, env_id=None, max_episode_steps=None).evaluation.agents["phoenix"] == [5, 5]


class Blaze(own_probes.Bench):
    def state(self):
        return {"fires": [(i, 7) for i in range(self.time + 1)]}


def test_state_that_grows_is_an_error_unless_it_is_left_out():
    with pytest.raises(solorl.UserError, match="needs a fixed shape"):
        train(mappo, env=Blaze, env_id=None)
    assert train(mappo, env=Blaze, env_id=None, read_as=("state=skip",)).evaluation.lengths == [5, 5]


def test_info_for_an_agent_that_has_left_counts():
    class Verdict(own_probes.Bench):
        def step(self, actions):
            obs, rewards, ended, *_ = super().step(actions)
            ended["steady"] = self.time == 1
            self.agents = [agent for agent in self.agents if agent != "steady"]
            return obs, rewards, ended, {}, {agent: {"won": self.time == 5} for agent in self.possible_agents}

    assert train(mappo, env=Verdict, env_id=None, log_info=("won",)).evaluation.infos == {"won": [1, 1]}


def test_step_that_all_sit_out_is_warned_of():
    class Night(own_probes.Bench):
        def step(self, actions):
            outcome, self.agents = super().step(actions), []
            return outcome

    with pytest.warns(UserWarning, match="became empty"):
        train(mappo, env=Night, env_id=None)
