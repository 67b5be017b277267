"""Tiny JAX environments with known answers, registered with each library as a user's own would be."""

import gymnax
import jax
import jax.numpy as jnp
import ml_collections
from brax import envs as brax
from flax import struct
from gymnax.environments import environment, spaces
from mujoco_playground import dm_control_suite

FORK, RICH, POOR = range(3)


def first_place(key):
    return jax.random.choice(key, 3, p=jnp.array([0.5, 0.25, 0.25]))


def at_the_fork(key, place, high, real_ending):
    """As probes.Fork: the place reached, the reward, and whether that is a real ending."""
    reached = jnp.where(jax.random.uniform(key) < high, RICH, POOR)
    is_fork = place == FORK
    reward = jnp.where(is_fork, 0.4 * (1 - high), place == RICH)
    return jnp.where(is_fork, reached, place), reward, ~is_fork | real_ending


@struct.dataclass
class State(environment.EnvState):
    value: jax.Array


class Probe(environment.Environment):
    def __init__(self, actions="discrete", real_ending=False, length=0, spoils=""):
        self.actions, self.real_ending, self.length, self.spoils = actions, real_ending, length, spoils

    def action_space(self, params):
        return spaces.Discrete(2) if self.actions == "discrete" else spaces.Box(0, 1, (1,))

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (3,))


class Fork(Probe):
    def reset_env(self, key, params):
        return jax.nn.one_hot(place := first_place(key), 3), State(0, place)

    def step_env(self, key, state, action, params):
        place, reward, terminated = at_the_fork(key, state.value, action.mean(), self.real_ending)
        return jax.nn.one_hot(place, 3), State(state.time + 1, place), reward, terminated, {}


class Clock(Probe):
    """Observes [step in the episode, a random start, the action] and pays 10 a step. A `length` ends it for real,
    and a start above 0.5 one step later. What it `spoils` is NaN at the third step."""

    def reset_env(self, key, params):
        start = jax.random.uniform(key)
        return jnp.array([0, start, 0]), State(0, start)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        given = {"obs": jnp.array([time, state.value, action.mean()]), "reward": 10.0}
        obs, reward = (jnp.where((time == 3) & (name == self.spoils), jnp.nan, x) for name, x in given.items())
        ends = bool(self.length) & (time == self.length + (state.value > 0.5))
        return obs, State(time, state.value), reward, ends, {"start": state.value}


class Parts(Probe):
    """An image, a number and a choice, under names that are not in sorted order."""

    def observation_space(self, params):
        return spaces.Dict({"z": spaces.Box(0, 1, (2,)), "eye": spaces.Box(0, 1, (6, 6, 2)), "a": spaces.Discrete(3)})

    def reset_env(self, key, params):
        shown = self.observation_space(params).sample(key)
        return dict(shown), State(0, jnp.zeros(()))

    def step_env(self, key, state, action, params):
        return self.reset_env(key, params)[0], State(state.time + 1, state.value), action.mean(), False, {}


class PhysicsFork(brax.Env):
    """In the form that Brax and Playground share, where a state holds its own randomness."""

    observation_size, action_size, backend, dt = 3, 1, "", 1

    def __init__(self, real_ending=False, config=None, config_overrides=None):
        self.real_ending = config.real_ending if config else real_ending

    def reset(self, rng):
        key, rest = jax.random.split(rng)
        return brax.State(None, jax.nn.one_hot(first_place(key), 3), jnp.zeros(()), jnp.zeros(()), {}, {"key": rest})

    def step(self, state, action):
        place, reward, done = at_the_fork(state.info["key"], state.obs.argmax(), (action[0] + 1) / 2, self.real_ending)
        return state.replace(obs=jax.nn.one_hot(place, 3), reward=reward, done=done.astype(float))


class Robot(PhysicsFork):
    """Its physics diverges at the third step. As Playground's robots do, it terminates then, and knows a secret."""

    def view(self, time):
        return {"state": time * jnp.ones((2, 2)) @ jnp.array([0.5, 0.5]), "privileged_state": jnp.full(5, time)}

    def reset(self, rng):
        return brax.State(None, self.view(0.0), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        time = jnp.where(state.obs["state"][0] == 2, jnp.nan, state.obs["state"][0] + 1)
        return state.replace(obs=self.view(time), reward=time, done=jnp.isnan(time).astype(float))


dm_control_suite.register_environment(
    "Robot", Robot, lambda: ml_collections.config_dict.create(episode_length=9, action_repeat=1, real_ending=False)
)
for probe in (Fork, Clock, Parts):
    gymnax.register(probe.__name__, probe)
brax.register_environment("Fork", PhysicsFork)
dm_control_suite.register_environment(
    "Fork", PhysicsFork, lambda: ml_collections.config_dict.create(episode_length=1, action_repeat=1, real_ending=False)
)
