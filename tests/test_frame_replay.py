"""Replay that stores each frame once, against a list that stores every stack."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import python, tensors_of

import solorl


def envs_of(num_envs, stack, frame_shape):
    spaces = solorl.Spaces(1, "", "discrete", 1, "", frame_stack=stack, frame_shape=frame_shape)
    return SimpleNamespace(spaces=spaces, num_envs=num_envs, has_masks=False, device=torch.device("cpu"))


def play(envs, steps, chance_of_ending=0.2, seed=0, first=0, shades=256):
    """Vector steps with random frames. Each transition's action is its number."""
    generator, count, (channels, *size) = torch.Generator().manual_seed(seed), envs.num_envs, envs.spaces.frame_shape

    def frame():
        return torch.randint(shades, (count, channels, *size), generator=generator, dtype=torch.uint8)

    obs = frame().repeat(1, envs.spaces.frame_stack, 1, 1)
    for t in range(first, first + steps):
        reached = torch.cat([obs[:, channels:], frame()], 1)
        terminated, truncated = torch.rand(2, count, generator=generator) < chance_of_ending
        number = t * count + torch.arange(count)
        yield solorl.Transition(obs, number[:, None], -number.float(), reached, terminated, truncated)
        starts = frame().repeat(1, envs.spaces.frame_stack, 1, 1)
        obs = torch.where((terminated | truncated)[:, None, None, None], starts, reached)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("solorl.replay.frames.FRAMES_IN_A_BLOCK", 2)


def through_a_file(replay):
    torch.save(replay.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.thorough
@pytest.mark.usefixtures("small_blocks")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    by_priority=st.booleans(),
    envs=st.builds(envs_of, st.integers(1, 3), st.integers(1, 4), st.sampled_from([(1, 2, 3), (3, 1, 1)])),
    # Each is the rows that a buffer has, and the steps that it takes before a resume replaces it.
    lives=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 30)), min_size=1, max_size=3),
    window_steps=st.integers(1, 4),
    chance_of_ending=st.sampled_from([0, 0.1, 0.5]),
    shades=st.sampled_from([2, 256]),  # with two, an episode often starts on the stack that the last one ended on
)
@example(False, envs_of(1, 4, (1, 2, 3)), [(3, 20), (12, 1), (12, 1)], 1, 0, 256)
@pytest.mark.parametrize("seed", range(3))
def test_samples_are_those_of_a_naive_buffer(seed, by_priority, envs, lives, window_steps, chance_of_ending, shades):
    replay, naive, added = None, [], 0
    for rows, steps in lives:
        before, replay = replay, solorl.Replay(envs, rows * envs.num_envs, budget=1000)
        priorities = solorl.Priorities(replay) if by_priority else None
        if before:
            replay.load_state_dict(through_a_file(before))
        for transition in play(envs, steps, chance_of_ending, seed + added, added, shades):
            replay.add(transition)
            naive = [*naive, transition][-rows:]
        naive[-1].truncated = torch.ones_like(naive[-1].truncated)
        added += steps

    torch.manual_seed(0)
    windows = (
        replay.windows_at(priorities.draw(600)[0], window_steps)
        if by_priority
        else replay.sample_windows(600, window_steps)
    )
    first = (added - len(naive)) * envs.num_envs
    assert windows.action[0].unique().tolist() == list(range(first, added * envs.num_envs))
    expected, index = solorl.stack(naive), windows.action[0, :, 0] - first
    counts = torch.ones(600, dtype=torch.bool)
    for k in range(window_steps):
        for name, field in tensors_of(expected).items():
            assert torch.equal(getattr(windows, name)[k, counts], field.flatten(0, 1)[index[counts]]), name
        counts &= ~(windows.terminated[k] | windows.truncated[k])
        index += envs.num_envs


def test_frames_that_were_altered_are_refused():
    envs = envs_of(1, 4, (1, 2, 2))
    (transition,) = play(envs, 1)
    transition.next_obs = transition.next_obs.flip(-1)
    with pytest.raises(solorl.UserError, match="frames unchanged"):
        solorl.Replay(envs, 10, 10).add(transition)


def prioritised(rows, steps):
    replay = solorl.Replay(envs := envs_of(2, 1, (1, 1, 1)), 2 * rows, budget=1000)
    priorities = solorl.Priorities(replay)
    for transition in play(envs, steps):
        replay.add(transition)
    return replay, priorities


@pytest.mark.thorough
@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("rows", [10, 13, 50])
def test_draws_follow_the_priorities(rows, restored):
    (replay, stored), priorities = prioritised(rows, steps=10), torch.arange(1.0, 21) ** 2
    stored.set(torch.arange(20), priorities)
    if restored:
        state, (replay, stored) = through_a_file(replay), prioritised(rows, steps=0)
        replay.load_state_dict(state)
    torch.manual_seed(0)
    index, chance = map(torch.cat, zip(*(stored.draw(32) for _ in range(1000)), strict=True))
    assert torch.equal(replay.windows_at(index, 1).action.flatten(), index)
    torch.testing.assert_close(chance, priorities[index] / priorities.sum())
    torch.testing.assert_close(index.bincount() / len(index), priorities / priorities.sum(), atol=0.002, rtol=0)


def test_new_transitions_get_the_highest_priority_so_far():
    replay, priorities = prioritised(rows=2, steps=2)
    priorities.set(torch.arange(4), torch.tensor([9.0, 1, 1, 1]))
    priorities.set(torch.arange(4), torch.ones(4))
    replay.add(next(play(envs_of(2, 1, (1, 1, 1)), 1, first=2)))
    index, chance = priorities.draw(20)
    windows = replay.windows_at(index, 1)
    assert dict(zip(windows.action.flatten().tolist(), chance.tolist(), strict=True)) == pytest.approx(
        {2: 0.05, 3: 0.05, 4: 0.45, 5: 0.45}
    )


MEASURE = """
import sys, torch, solorl
from pathlib import Path
from solorl import formats
from test_frame_replay import envs_of, play

def peak():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

envs, size, before = envs_of(8, 4, (1, 84, 84)), int(sys.argv[1]), peak()
replay, path = solorl.Replay(envs, size, budget=10**9), Path("checkpoint.pt")
solorl.Priorities(replay)
if path.exists():
    replay.load_state_dict(formats.load(path, "checkpoint")["parts"])
else:
    for transition in play(envs, size // 7, chance_of_ending=0.0025):  # games of 200 steps, as in random Breakout
        replay.add(transition)
    formats.save(path, "checkpoint", {"step": 0, "phases": {}, "spaces": 0, "random": 0, "parts": replay.state_dict()})
assert len(replay) == size
print(peak() - before)
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize(("size", "limit"), [(30_000, 0.37e9), pytest.param(10**6, 7.5e9, marks=pytest.mark.slow)])
def test_peak_memory_of_filling_saving_and_restoring(size, limit):
    filled_and_saved, restored = (int(python("-c", MEASURE, size).stdout) for _ in range(2))
    print(filled_and_saved, restored)
    assert np.all(0.95 * size * 84**2 < np.array([filled_and_saved, restored]))
    assert filled_and_saved < limit and restored < limit
