"""On the same weights and with as many gradients, our attacks leave accuracy no higher than Foolbox's or torchattacks'.

torchattacks pins an old `requests`, so no extra has it: `pip install --no-deps torchattacks`.
"""

import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

from sneppx_jax import arc

pytestmark = pytest.mark.peers

_digits = load_digits()
IMAGES, CLASSES = np.float32(_digits.data / 16), _digits.target
X, LABELS = IMAGES[1200:], CLASSES[1200:]
RADII = {"linf": (0.05, 0.1), "l2": (0.3, 0.5)}


class Network:
    """An MLP that PyTorch has trained, in both libraries."""

    def __init__(self, noise):
        import torch

        torch.manual_seed(0)
        layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        self.torch = torch.nn.Sequential(torch.nn.Flatten(), *layers)
        optimizer = torch.optim.Adam(self.torch.parameters(), 0.02)
        x, labels = torch.tensor(IMAGES[:1200]), torch.tensor(CLASSES[:1200])
        for _ in range(100):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.torch(x + noise * torch.randn_like(x)), labels).backward()
            optimizer.step()
        self.weights = [p.numpy().T for p in self.torch.eval().requires_grad_(False).parameters()]
        self.batch = torch.tensor(X).reshape(-1, 1, 8, 8), torch.tensor(LABELS)

    def __call__(self, x):
        w1, b1, w2, b2 = self.weights
        hidden = x @ w1 + b1[None]
        return (hidden * (hidden > 0)) @ w2 + b2[None]

    def cross_entropy(self, x):
        return optax.softmax_cross_entropy_with_integer_labels(self(x), LABELS)

    def margin(self, x):
        return arc.margin_loss(self(x), LABELS)

    def survivors(self, attacked, radius=np.inf):
        """How many examples are right when clean, and are not wrong at `attacked` within an L2 radius."""
        attacked = np.asarray(attacked).reshape(X.shape)
        clean, still = (np.asarray(self(x)).argmax(1) == LABELS for x in (X, attacked))
        return int((clean & (still | (np.linalg.norm(attacked - X, axis=1) > radius))).sum())


@pytest.fixture(scope="module", params=[0.0, 0.3], ids=["plain", "hardened"])
def network(request):
    return Network(request.param)


@pytest.fixture(params=["foolbox", "torchattacks"])
def peer(request, network):
    """Each attack as a function of the radius and steps, and with the library's defaults otherwise."""
    if request.param == "torchattacks":
        library = pytest.importorskip("torchattacks")
        return {
            "fgsm": lambda eps: library.FGSM(network.torch, eps)(*network.batch),
            # Its default step is meant for one radius, so it gets the rule of Madry et al.
            "linf": lambda eps, steps: library.PGD(network.torch, eps, 2.5 * eps / steps, steps)(*network.batch),
            "l2": lambda eps, steps: library.PGDL2(network.torch, eps, 2.5 * eps / steps, steps)(*network.batch),
            "cw": lambda: library.CW(network.torch, steps=300)(*network.batch),
        }
    import foolbox

    def run(attack, eps=None):
        return attack(foolbox.PyTorchModel(network.torch, bounds=(0, 1)), *network.batch, epsilons=eps)[1]

    return {
        "fgsm": functools.partial(run, foolbox.attacks.FGSM()),
        "linf": lambda eps, steps: run(foolbox.attacks.LinfPGD(rel_stepsize=2.5 / steps, steps=steps), eps),
        "l2": lambda eps, steps: run(foolbox.attacks.L2PGD(rel_stepsize=2.5 / steps, steps=steps), eps),
        "cw": lambda: run(foolbox.attacks.L2CarliniWagnerAttack(3, steps=100, stepsize=0.1, initial_const=0.3)),
    }


def test_our_attacks_are_no_weaker(network, peer):
    pairs = [(arc.fgsm(network.cross_entropy, X, eps=0.1, bounds=(0, 1)), peer["fgsm"](0.1), np.inf)]
    for norm, steps in itertools.product(RADII, (5, 40)):
        options = {"steps": steps, "norm": norm, "key": jax.random.key(0), "bounds": (0, 1)}
        for eps in RADII[norm]:
            pairs.append((arc.pgd(network.cross_entropy, X, eps=eps, **options), peer[norm](eps, steps), np.inf))
    nearest = arc.cw(network.margin, X, steps=94, searches=3, bounds=(0, 1)), peer["cw"]()  # 300 passes each.
    pairs += [(*nearest, radius) for radius in (*RADII["l2"], 0.8)]

    ours, theirs = np.array([[network.survivors(x, radius) for x in both] for *both, radius in pairs]).T
    print(f"Right of {len(X)}: ours {ours}, theirs {theirs}")
    assert ours.sum() <= theirs.sum()
    assert (ours <= theirs + 3).all()  # Random starts decide an example or two.
    assert 0 < theirs.min() < theirs.max() < network.survivors(X)
