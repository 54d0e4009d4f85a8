"""A PyTorch `Sequential` as a stock JAX function with the same weights. Its images have their channels last."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import nn

Weights = list[list[Array]]
Network = Callable[[Weights, Array], Array]


class Round(nn.Module):
    """Rounds pixels to 8 bits, which leaves no gradient."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.round(255 * x) / 255


class FlattenChannelsLast(nn.Module):
    """Unlike `nn.Flatten`, it copies nothing in either library's fastest layout."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1).flatten(1)


def convert(model: nn.Sequential) -> tuple[Weights, Network]:
    def network(weights: Weights, x: Array) -> Array:
        for layer, parameters in zip(model, weights, strict=True):
            x = _apply(layer, parameters, x)
        return x

    weights = [[_relayout(parameter.detach().numpy()) for parameter in layer.parameters()] for layer in model]
    return jax.device_put(weights), network


def _relayout(parameter: np.ndarray) -> np.ndarray:
    """Convolutions go from [out, in, h, w] to [out, h, w, in], and dense layers to [in, out]."""
    return np.moveaxis(parameter, 1, -1) if parameter.ndim == 4 else parameter.T


def _apply(layer: nn.Module, parameters: list[Array], x: Array) -> Array:
    match layer:
        case nn.Linear():
            kernel, bias = parameters
            return x @ kernel + bias
        case nn.Conv2d():
            kernel, bias = parameters
            padding = [(size, size) for size in layer.padding]
            layout = "NHWC", "OHWI", "NHWC"
            return jax.lax.conv_general_dilated(x, kernel, layer.stride, padding, dimension_numbers=layout) + bias
        case nn.ReLU():
            return jax.nn.relu(x)
        case nn.AdaptiveAvgPool2d(output_size=1):
            return x.mean((1, 2), keepdims=True)
        case FlattenChannelsLast():
            return x.reshape(len(x), -1)
        case Round():
            return jnp.round(255 * x) / 255
    raise TypeError(f"no JAX form of {layer}")
