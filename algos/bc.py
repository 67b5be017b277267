"""Behaviour cloning: fit a policy to a dataset's actions by maximum likelihood.

Pomerleau, 1988, "ALVINN: An Autonomous Land Vehicle in a Neural Network". It ignores rewards, so it matches the data's
average behaviour. The policy has PPO's form, so PPO can fine-tune it with --init-from.

Departures from the paper: the loss is the negative log-likelihood. Validation holds out whole episodes, since
consecutive steps are nearly alike. Continuous actions are rescaled to [-1, 1], and their standard deviation is
state-independent and has a floor. Observations are standardised and clipped to +-10. Images go through an encoder
(output scaled by 0.25).

    python algos/bc.py --dataset mine/cartpole-v0
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

import solorl
from solorl import Count, Depth, Fraction, NonNegative, Size, Width

SCRIPT = solorl.Script(
    globals(),
    family="ppo",
    actions=["discrete", "multi_discrete", "continuous", "mixed"],
    masks=True,
    images=True,
    bfloat16=True,
)
HELD_OUT_FREQUENCY = 20  # updates between measurements of the held-out loss


@dataclass(kw_only=True)
class Args(solorl.OfflineArgs):
    """Behaviour cloning."""

    total_updates: Count = 20_000
    """the budget, in updates"""
    batch_size: Size = 256
    """transitions in each update"""
    learning_rate: NonNegative = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    held_out_share: Fraction = 0.1
    """the fraction of episodes held out for validation, logged as losses/held_out_loss"""
    min_log_std: float = -2.0
    """for continuous actions, a lower limit on the log of the policy's standard deviation"""
    norm_obs: bool = True
    """standardise observations by the dataset's statistics"""
    hidden_size: Width = 256
    """the width of each hidden layer"""
    num_layers: Depth = 2
    """hidden layers in each network"""
    activation: Literal["relu", "tanh"] = "relu"
    """the activation function of the hidden layers"""


def network(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(args.num_layers):
        layers += [nn.Linear(inputs, args.hidden_size), {"relu": nn.ReLU, "tanh": nn.Tanh}[args.activation]()]
        inputs = args.hidden_size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """A categorical distribution for each discrete part of the action, and a Gaussian for any continuous ones."""

    def __init__(self, spaces: solorl.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = solorl.ObsNormalizer(spaces, enabled=args.norm_obs)
        self.encoder = solorl.Encoder(spaces)
        self.distribution = solorl.ActionDistribution(spaces)
        self.actor = network(self.encoder.size, self.distribution.size, args)

    def features(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The concatenated logits of the discrete parts, followed by the means of any continuous ones."""
        return self.actor(self.features(obs))

    def log_prob(self, features: Tensor, action: Tensor, mask: Tensor | None) -> Tensor:
        return self.distribution.log_prob_and_entropy(self.actor(features), action, mask)[0]

    @torch.no_grad()
    def keep_noise_above(self, min_log_std: float) -> None:
        """On deterministic data, maximum likelihood would drive the standard deviation to zero."""
        for log_std in self.distribution.parameters():
            log_std.clamp_(min=min_log_std)

    def act(
        self, obs: Tensor, state: Tensor | None = None, mask: Tensor | None = None, stochastic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self.distribution.to_bounds(self.distribution.draw(self(obs), mask, stochastic)), state


def cloning_loss(policy: Policy, batch: solorl.Transition) -> Tensor:
    return -policy.log_prob(policy.features(batch.obs), batch.action, batch.mask).mean()


def train(args: Args) -> solorl.Result:
    with solorl.OfflineRun(args, script=SCRIPT) as run:
        data, held_out = run.dataset.split(args.held_out_share, args.seed)
        if args.held_out_share and not held_out:
            run.warn("The dataset has one episode, so none is held out.")
        policy = Policy(data.spaces, args).to(run.device)
        policy.normalizer.fit(batch.obs for batch in data.batches())
        optimizer = solorl.Adam(policy, lr=args.learning_rate)
        run.keep(policy, optimizer=optimizer)

        @run.compile
        def update(batch: solorl.Transition) -> dict[str, Tensor]:
            solorl.minimize(loss := cloning_loss(policy, batch), optimizer)
            policy.keep_noise_above(args.min_log_std)
            return {"losses/policy_loss": loss}

        while run.unfinished():
            if args.anneal_lr:
                solorl.scale_lr(optimizer, 1 - run.progress)
            run.log(update(data.sample(args.batch_size)))
            if held_out and run.step % HELD_OUT_FREQUENCY == 0:
                with torch.no_grad():
                    run.log({"losses/held_out_loss": cloning_loss(policy, held_out.sample(args.batch_size))})
    return run.result


if __name__ == "__main__":
    solorl.main(train, Args)
