"""Exports three small PyTorch models, and records their batches and PyTorch's losses in tests/train/recorded.

The tests need no PyTorch. To record again: python tests/train/record.py
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

FOLDER = Path(__file__).parent / "recorded"
STEPS, BATCHES = 20, 4


class Transformer(nn.Module):
    """A causal language model whose head is its embedding. The mask is a constant of the graph."""

    def __init__(self, words=24, width=16, length=6):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width) / 4)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("mask", torch.full((length, length), -torch.inf).triu(1))

    def forward(self, ids):
        x = self.words(ids) + self.places
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-1, -2) / 8**0.5 + self.mask).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return self.head(self.norms[2](x + self.mlp(self.norms[1](x)))) / 4


def record(name, model, x, labels, optimizer, clip=None, **export):
    torch.onnx.export(
        model.eval(), (x[0],), FOLDER / f"{name}.onnx", input_names=["x"], output_names=["y"], dynamo=False,
        dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}}, opset_version=17, **export,
    )  # fmt: skip
    losses = []
    for step in range(STEPS):
        scores = model.train()(x[step % BATCHES])
        loss = nn.functional.cross_entropy(scores.flatten(0, -2), labels[step % BATCHES].flatten())
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    scores = model.eval()(x[0]).detach()
    np.savez_compressed(FOLDER / f"{name}.npz", x=x, labels=labels, losses=losses, scores=scores)


def main():
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 12), nn.LeakyReLU(0.1), nn.Linear(12, 4))
    sgd = torch.optim.SGD(mlp.parameters(), 0.1, momentum=0.9, weight_decay=0.01, nesterov=True)
    record("mlp", mlp, torch.randn(BATCHES, 8, 10), torch.randint(4, (BATCHES, 8)), sgd)

    cnn = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32, 5)),
    )
    adam = torch.optim.Adam(cnn.parameters(), 0.01, weight_decay=0.01)
    x, labels = torch.randn(BATCHES, 6, 2, 8, 8), torch.randint(5, (BATCHES, 6))
    record("cnn", cnn, x, labels, adam, do_constant_folding=False)  # folding would take the batch norms away

    transformer, ids = Transformer(), torch.randint(24, (BATCHES, 4, 7))
    labels = ids[..., 1:].where(torch.rand(BATCHES, 4, 6) > 0.2, -100)
    adamw = torch.optim.AdamW(transformer.parameters(), 0.01, weight_decay=0.1)
    record("transformer", transformer, ids[..., :-1], labels, adamw, clip=0.5)


if __name__ == "__main__":
    main()
