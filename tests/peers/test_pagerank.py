"""PageRank on SNAP's wiki-Vote against NetworkX."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io

from sneppx_jax import sparse

pytestmark = pytest.mark.peers

WIKI_VOTE = Path(__file__).parents[3] / "shared" / "data" / "matrices" / "wiki-Vote.mtx"


@pytest.mark.skipif(not WIKI_VOTE.exists(), reason="needs wiki-Vote.mtx")
def test_wiki_vote_matches_tightly_converged_networkx():
    import networkx

    graph = networkx.from_scipy_sparse_array(scipy.io.mmread(WIKI_VOTE, spmatrix=False), create_using=networkx.DiGraph)
    ranks = networkx.pagerank(graph, tol=1e-15, max_iter=1000)
    expected = np.array([ranks[node] for node in range(len(graph))])

    A, ids = sparse.read_graph(WIKI_VOTE)
    np.testing.assert_allclose(sparse.pagerank(A, tolerance=1e-8).ranks, expected, rtol=1e-5)
    assert [node for node, _ in sparse.top_nodes(A, ids)] == (np.argsort(-expected)[:10] + 1).tolist()
