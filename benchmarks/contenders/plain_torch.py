"""Eager PyTorch with fused AdamW, on tensors that stay on the device and are indexed directly.

Flax pads a strided convolution below and to the right, and PyTorch's `padding=1` in effect above
and to the left. Turning the images and the weights upside down once makes the two the same
function, and spares PyTorch a padded copy at every step.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from workloads import DECAY, EPSILON, RATE, Workload

from contenders.job import Job, Tree


class Network(nn.Module):
    def __init__(self, work: Workload, params: Tree) -> None:
        super().__init__()
        self.work, self.convolves = work, work.kind == "cnn"
        stem = "conv" if self.convolves else "dense"
        self.names = [*(f"{stem}_{index}" for index in range(len(work.widths))), "head"]
        self.layers = []
        for name in self.names:
            kernel = self._turned(params[name]["kernel"])
            if kernel.ndim == 4:
                layer, weight = nn.Conv2d(*kernel.shape[2:], 3, 2, 1), kernel.transpose(3, 2, 0, 1)
            else:
                layer, weight = nn.Linear(*kernel.shape), kernel.T
            arrays = {"weight": weight, "bias": params[name]["bias"]}
            layer.load_state_dict({k: torch.from_numpy(v.copy()) for k, v in arrays.items()})
            self.add_module(name, layer)
            self.layers.append(layer)
        self.to(memory_format=torch.channels_last)

    def _turned(self, kernel: np.ndarray) -> np.ndarray:
        """A kernel in Flax's layout, for images the other way up. It is its own inverse."""
        if kernel.ndim == 4:
            return kernel[::-1, ::-1]
        if self.convolves:
            return kernel.reshape(-1, self.work.widths[-1], kernel.shape[1])[::-1].reshape(
                kernel.shape
            )
        return kernel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Images are `[batch, height, width, channels]`, in memory too."""
        x = x.permute(0, 3, 1, 2) if self.convolves else x
        for layer in self.layers[:-1]:
            x = layer(x).relu_()
        return self.layers[-1](x.permute(0, 2, 3, 1).flatten(1) if self.convolves else x)

    def optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [layer.weight for layer in self.layers], "weight_decay": DECAY},
            {"params": [layer.bias for layer in self.layers], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, RATE, eps=EPSILON, fused=True)

    def flax_params(self) -> Tree:
        params = {}
        for name, layer in zip(self.names, self.layers, strict=True):
            weight, bias = (x.detach().cpu().numpy() for x in (layer.weight, layer.bias))
            kernel = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
            params[name] = {"kernel": self._turned(kernel), "bias": bias}
        return params


class Batches:
    """Each pass over it is an epoch in a new order."""

    def __init__(self, job: Job) -> None:
        self.work, self.device, data = job.work, "cuda" if job.gpu else "cpu", job.data()
        if job.work.kind == "cnn":
            for images in np.array_split(data["features"], 64):  # in place, to add no memory
                images[:] = images[:, ::-1, ::-1]
        self.features = torch.from_numpy(data["features"]).to(self.device)
        self.labels = torch.from_numpy(data["target"]).to(self.device, torch.long)

    def __len__(self) -> int:
        return self.work.steps_per_epoch

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        order = torch.randperm(len(self.labels), device=self.device)
        for rows in order.split(self.work.batch_size):
            yield self.features.index_select(0, rows), self.labels.index_select(0, rows)


def prepare(job: Job) -> tuple[Network, Batches]:
    torch.manual_seed(0)
    if job.gpu:
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default there
        torch.backends.cudnn.benchmark = True
    batches = Batches(job)
    return Network(job.work, job.variables()["params"]).to(batches.device), batches


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def train(job: Job) -> None:
    network, batches = prepare(job)
    optimizer = network.optimizer()
    for _ in range(job.epochs):
        for features, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(features), labels).backward()
            optimizer.step()
            job.step_done(wait)
        job.epoch_done(wait, network.flax_params)
    wait()
