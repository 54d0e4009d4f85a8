"""A training step of a two-layer GCN and of a two-layer GAT, on 2 M edges, against PyTorch Geometric.

A step is the loss, its gradients and Adam. Normalisation and self-loops are prepared once for every contender.
"""

import ctypes
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import torch
import torch_geometric
from jax import Array

import sneppx_jax as sx
from experiments.benchmarks import matrices
from experiments.benchmarks.harness import Contender, normal, race, report, to_torch

NODES, EDGES, FEATURES, CLASSES = 100_000, 2_000_000, 64, 16
LAYERS = (8, 8), (1, CLASSES)
"""The heads of each layer of the GAT, and their width. The GCN's layers are as wide as all heads together."""

Layer = dict[str, Array]
Convolution = Callable[[Layer, sx.sparse.CSR, Array], Array]


def gcn_layer(layer: Layer, A: sx.sparse.CSR, x: Array) -> Array:
    return A @ sx.ops.linear(x, layer["weight"]) + layer["bias"]


def gat_layer(layer: Layer, A: sx.sparse.CSR, x: Array) -> Array:
    x = sx.ops.linear(x, layer["weight"]).reshape(len(x), *layer["source"].shape)
    scores = sx.sparse.sddmm(A, (x * layer["target"]).sum(-1), (x * layer["source"]).sum(-1), op="add")
    weights = sx.sparse.softmax(scores.with_values(jax.nn.leaky_relu(scores.values, 0.2)))
    return sx.sparse.aggregate(weights, x).reshape(len(x), -1) + layer["bias"]


def initial_layers() -> list[Layer]:
    return [
        {
            "weight": normal(FEATURES, heads * dim, seed=heads) / 8,
            "bias": jnp.zeros(heads * dim),
            "source": normal(heads, dim, seed=2) / 4,
            "target": normal(heads, dim, seed=3) / 4,
        }
        for heads, dim in LAYERS
    ]


def ours(convolve: Convolution, m: scipy.sparse.csr_array, x: Array, labels: Array) -> Contender:
    optimizer = optax.adam(0.01)

    def loss(layers: list[Layer], A: sx.sparse.CSR, x: Array) -> Array:
        hidden = jax.nn.relu(convolve(layers[0], A, x))
        return sx.ops.cross_entropy(convolve(layers[1], A, hidden), labels)

    @jax.jit
    def step(layers: list[Layer], moments: optax.OptState, A: sx.sparse.CSR, x: Array) -> tuple:
        value, gradients = jax.value_and_grad(loss)(layers, A, x)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(layers, updates), moments, (value, 100 * gradients[0]["weight"].T)

    state = [initial_layers(), optimizer.init(initial_layers())]
    A = sx.sparse.CSR.from_scipy(m)

    def contender() -> tuple[Array, Array]:
        *state[:], checked = step(*state, A, x)
        return jax.block_until_ready(checked)

    return contender


def torch_layers(kind: str) -> torch.nn.ModuleList:
    modules = torch.nn.ModuleList()
    for layer, (heads, dim) in zip(initial_layers(), LAYERS, strict=True):
        if kind == "GCN":
            module = torch_geometric.nn.GCNConv(FEATURES, heads * dim, normalize=False)
        else:
            module = torch_geometric.nn.GATConv(FEATURES, dim, heads, add_self_loops=False)
            module.att_src.data = to_torch(layer["source"][None])
            module.att_dst.data = to_torch(layer["target"][None])
        module.lin.weight.data = to_torch(layer["weight"].T)
        modules.append(module)
    return modules


def theirs(
    kind: str, convolve: Callable[..., torch.Tensor], x: Array, labels: Array, compile: bool = False
) -> Contender:
    first, second = modules = torch_layers(kind)
    optimizer = torch.optim.Adam(modules.parameters(), 0.01, fused=True)
    features, targets = to_torch(x), to_torch(labels).long()

    def loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(convolve(second, convolve(first, features).relu()), targets)

    forward = torch.compile(loss) if compile else loss

    def contender() -> tuple[torch.Tensor, torch.Tensor]:
        optimizer.zero_grad()
        value = forward()
        value.backward()
        optimizer.step()
        return value, 100 * first.lin.weight.grad

    return contender


def contenders(kind: str, nodes: int = NODES, edges: int = EDGES) -> dict[str, Contender]:
    m = matrices.power_law(nodes, edges) + scipy.sparse.eye_array(nodes, dtype=np.float32)
    m = scipy.sparse.csr_array(m * m.sum(1)[:, None] ** -0.5 * m.sum(0) ** -0.5)
    m.sort_indices()
    data = normal(nodes, FEATURES), jnp.asarray(np.random.default_rng(0).integers(CLASSES, size=nodes))

    pairs = torch.tensor(np.stack(m.nonzero()[::-1])).long()
    weights = torch.tensor(m.data)
    index = torch_geometric.EdgeIndex(pairs, sparse_size=m.shape, sort_order="col").fill_cache_()
    csr = torch.sparse_csr_tensor(*map(torch.tensor, (m.indptr, m.indices, m.data)), m.shape, check_invariants=True)
    edge_weights = (weights,) if kind == "GCN" else ()
    result = {
        "ours": ours(gcn_layer if kind == "GCN" else gat_layer, m, *data),
        "edge list": theirs(kind, lambda conv, x: conv(x, pairs, *edge_weights), *data),
        "compiled": theirs(kind, lambda conv, x: conv(x, pairs, *edge_weights), *data, compile=True),
    }
    if kind == "GAT":  # It has no fused path: a sparse tensor or an EdgeIndex gives the same gathers and scatters.
        return result
    return result | {
        "sparse CSR": theirs(kind, lambda conv, x: conv(x, csr), *data),
        # GCNConv does not fuse an EdgeIndex by itself. This one keeps its transpose for the backward pass.
        "EdgeIndex": theirs(
            kind, lambda conv, x: index.matmul(conv.lin(x), weights, transpose=True) + conv.bias, *data
        ),
    }


def peak_megabytes(contender: Contender) -> float:
    """How far the resident memory rises during a step. It needs Linux and glibc."""

    def status(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = status("VmRSS")
    contender()
    return status("VmHWM") - before


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    for kind in ("GCN", "GAT"):
        steps = contenders(kind)
        seconds = race(steps, rounds=3)
        report(kind, seconds, "MB: " + ", ".join(f"{name} {peak_megabytes(step):.0f}" for name, step in steps.items()))


if __name__ == "__main__":
    main()
