"""A small model of text loses accuracy in a 3-bit scheme, and wins most of it back by training through the rounding."""

from pydoc_data.topics import topics

import torch
from torch import nn

import fastk as fk

CONTEXT, WIDTH = 8, 128
SCHEME = fk.Scheme("int3", 32)


class RoundedLinear(nn.Linear):
    format = "float32"

    def forward(self, x):
        return nn.functional.linear(
            fk.fake_quantize(x, self.format), fk.fake_quantize(self.weight, self.format), self.bias
        )


def loss_on(model, windows):
    """Of the last byte of each window, given the others."""
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def train(model, windows, steps, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_on(model, windows[torch.randint(len(windows), (256,))]).backward()
        optimizer.step()
        schedule.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    held_out, windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1).tensor_split([20_000])
    layers = RoundedLinear(16 * CONTEXT, WIDTH), nn.ReLU(), RoundedLinear(WIDTH, 128)
    model = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), *layers)

    train(model, windows, 800, 1e-2)
    print(f"Held-out loss in float32: {loss_on(model, held_out).item():.3f}")
    RoundedLinear.format = SCHEME
    print(f"With weights and activations in 3 bits: {loss_on(model, held_out).item():.3f}")
    train(model, windows, 800, 5e-3)
    print(f"After fine-tuning through fake_quantize: {loss_on(model, held_out).item():.3f}")
