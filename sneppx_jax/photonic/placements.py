"""The products of a traced call, each with the layer that it belongs to and the parts that its operands play."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sneppx_jax.photonic import origins
from sneppx_jax.photonic.names import given_arrays
from sneppx_jax.photonic.origins import Attention, Mark, Origin, Side
from sneppx_jax.photonic.products import PRODUCT_PRIMITIVES
from sneppx_jax.photonic.sources import Fact, Pick, Source, operand_sources, preceding_layer
from sneppx_jax.rewrite.evaluation import Input, Iteration, Operand
from sneppx_jax.rewrite.programs import Path
from sneppx_jax.rewrite.sites import Site
from sneppx_jax.rewrite.tracing import TracedCall


@dataclass(frozen=True)
class Placement:
    """What is known about one product before it runs."""

    site: Site
    features_side: Side
    attention: Attention | None
    has_stored_weights: bool
    layer: str
    picks: tuple[Pick, ...]  # Which of a stack of layers it is.
    experts: Operand | None
    weights_made_by: frozenset[Path] = frozenset()  # The products that compute the weights which its features meet.

    @property
    def first_side(self) -> Side:
        """The operand that the chip gets first: the features, or else attention weights."""
        return self.features_side if self.attention is None else self.attention.weights_side

    @property
    def indices(self) -> list[int]:
        """The layers of its stack that it may be."""
        indices = [0]
        for start, count, size in self.picks:
            blocks = [start // size] if isinstance(start, int) else range(count)
            indices = [index * count + block for index in indices for block in blocks]
        return indices


def place(call: TracedCall, sites: Iterable[Site]) -> dict[Path, Placement]:
    """Each product among these sites that lies where it can be replaced, by its path."""
    given = given_arrays(call)
    all_origins = origins.operand_origins(call.program, given)
    sources = operand_sources(call.program, given, all_origins)
    by_path = {site.path: site for site in sites}
    products = [path for path, site in by_path.items() if site.name in PRODUCT_PRIMITIVES and path in sources]
    return {path: _placement(by_path[path], all_origins[path], sources[path], by_path) for path in products}


def _placement(
    site: Site, operands: Sequence[Origin], sources: Sequence[Fact], sites: Mapping[Path, Site]
) -> Placement:
    def is_known(number: int | Input | None) -> bool:
        """A loop or branch that has ended cannot tell which weights it took."""
        if isinstance(number, Iteration):
            return sites[number.path].encloses(site)
        return sites[number.path].reaches(site) if isinstance(number, Operand) else True

    features_side = origins.features_side(site.equation, operands)
    attention = origins.find_attention(site.equation, operands)
    weights_side = 1 - features_side if attention is None else attention.weights_side
    stored = sources[weights_side]
    is_stored = attention is None or Mark.STORED_MATRIX in operands[weights_side].marks
    if is_stored and isinstance(stored, Source):
        picks = tuple(pick for pick in stored.picks if is_known(pick.start))
        experts = stored.experts if is_known(stored.experts) else None
        meets_features = any(origin.may_hold_features for origin in operands)
        made_by = stored.made_by if meets_features else frozenset()
        # The cells hold the values of attention, even where its weights are learned.
        return Placement(site, features_side, attention, attention is None, stored.name, picks, experts, made_by)

    # A product without stored weights is named after the layer before it: for attention, that of the values.
    kind = "activations" if attention is None else "attention"
    before = preceding_layer(sources if attention is None else [sources[1 - weights_side]])
    if before is None:
        return Placement(site, features_side, attention, False, f":{kind}", (), None)
    picks = tuple(pick for pick in before.picks if is_known(pick.start))
    return Placement(site, features_side, attention, False, f"{before.name}:{kind}", picks, None)


def stack_sizes(placements: Iterable[Placement]) -> dict[str, int]:
    """How many layers each name stands for, in the order of the program."""
    sizes: dict[str, int] = {}
    for placement in placements:
        size = math.prod(pick.blocks for pick in placement.picks)
        sizes[placement.layer] = max(size, sizes.get(placement.layer, 1))
    return sizes


def layer_names(stack: str, size: int) -> list[str]:
    """The name of each layer of a stack."""
    return [stack] if size == 1 else [f"{stack}[{index}]" for index in range(size)]
