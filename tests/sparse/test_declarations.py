"""A graph file is read as it declares, and refused where it leaves the reading open."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pytest
import scipy.sparse

from sneppx_jax import sparse
from sneppx_jax.cli import main

ONE_WAY = {(1, 2): 1, (1, 3): 1}
BOTH_WAYS = ONE_WAY | {(2, 1): 1, (3, 1): 1}
PATTERN = "%%MatrixMarket matrix coordinate pattern general\n"
HASHTAGS = "Source,Target\nann,#ai\n#ai,#ml\n#ml,ann\n"


@pytest.fixture
def edges(tmp_path):
    def edges(content, **options):
        (tmp_path / "graph").write_bytes(content.encode() if isinstance(content, str) else content)
        A, ids = sparse.read_graph(tmp_path / "graph", **options)
        return {(ids[i], ids[j]): weight for (i, j), weight in A.to_scipy().todok().items()}

    return edges


@pytest.mark.parametrize(
    "text",
    [
        "% sym unweighted\n1 2\n1 3\n",
        "% sym positive\n% 2 3 3\n1 2 1 1247658439 \n1 3 1 1247658440 \n",
        "% sym unweighted,\n1,2\n1,3\n",
        "# Undirected graph: a.txt\n# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n1\t3\n",
        "Source,Target,Type,Id,Label\n1,2,Undirected,0,\n1,3,undirected,1,\n",
        "Source,Target,Art\n1,2,Undirected\n1,3,Undirected\n",
        "from,to,directed\n1,2,False\n1,3,False\n",
    ],
)
def test_undirected_files(edges, text):
    assert edges(text) == BOTH_WAYS
    assert edges(text, directed=True) == ONE_WAY


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n1 3\n",
        "% asym unweighted\n1 2\n1 3\n",
        "# Directed graph (each unordered pair of nodes is saved once)\n# From an undirected one\n1 2\n1 3\n",
        "Source,Target,Type\n1,2,Directed\n1,3,friend\n",
        PATTERN + "3 3 2\n1 2\n1 3\n",
        PATTERN + "% note\n%3 3 2\n1 2\n1 3\n",
        PATTERN + "%3 3 2\n3 3 2\n1 2\n1 3\n",
    ],
)
def test_directed_files(edges, text):
    assert edges(text) == ONE_WAY
    assert edges(text, directed=False) == BOTH_WAYS


def test_directed_applies_to_npz(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array([[5.0, 2], [0, 0]]))
    assert sparse.read_graph(tmp_path / "a.npz", directed=False)[0].todense().tolist() == [[5, 2], [2, 0]]


@pytest.mark.parametrize(("flags", "rank"), [([], 0.486), (["--directed", "True"], 0.260)])
def test_the_command_ranks_what_the_file_declares(tmp_path, capsys, flags, rank):
    (tmp_path / "out.star").write_text("% sym unweighted\n1 2\n1 3\n")
    assert main(["pagerank", str(tmp_path / "out.star"), *flags]) == 0
    ranks = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert float(ranks["1"]) == pytest.approx(rank, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("% sym posweighted\n1 1 5\n1 2 3\n", {}, {(1, 1): 5, (1, 2): 3, (2, 1): 3}),
        ("% sym posweighted\n1 2 3\n2 1 3\n", {}, {(1, 2): 3, (2, 1): 3}),
        ("% asym posweighted\n1 2 200000000\n", {}, {(1, 2): 2e8}),
        ("% asym unweighted\n1 2 1999\n", {}, {(1, 2): 1}),
        ("% bip unweighted\n1 1\n", {}, {("left:1", "right:1"): 1, ("right:1", "left:1"): 1}),
        ("Source,Target,Type\n1,2,Directed\n2,3,Mutual\n", {}, {(1, 2): 1, (2, 3): 1, (3, 2): 1}),
        ("# target source weight\n1 2 3\n", {}, {(2, 1): 3}),
        (HASHTAGS, {"comments": False}, {("ann", "#ai"): 1, ("#ai", "#ml"): 1, ("#ml", "ann"): 1}),
        (HASHTAGS, {"comments": True}, {("ann", "#ai"): 1}),
        ("#source,target\na,b\n# a, b\n", {}, {("a", "b"): 1}),
        ("1 2\n#2 3\n1 3\n", {}, ONE_WAY),
        ("3 2\n1 2\n1 3\n", {"skip_lines": 1}, ONE_WAY),
        ("3 2\n1 2\n1 3\n", {"header": False}, ONE_WAY | {(3, 2): 1}),
        ("1 2 {'weight': 3.0}\n1 3 {}\n", {}, {(1, 2): 3, (1, 3): 1}),
        ("a,b,{'note': \"'weight': 9\", 'weight': np.float64(0.5)}\nc,d,{}\n", {}, {("a", "b"): 0.5, ("c", "d"): 1}),
        ("1 2 {'weight': 3.0}\n1 3 {}\n", {"weighted": False}, ONE_WAY),
        ("1 2 {'value': 3}\n", {"weighted": True}, {(1, 2): 3}),
        ("%%MatrixMarket matrix coordinate real general\n%3 3 2\n3 3 1\n2 3 4\n", {}, {(3, 3): 1, (2, 3): 4}),
    ],
)
def test_readings(edges, text, options, expected):
    assert edges(text, **options) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HASHTAGS, "line 3: '#ai,#ml' could be a comment or an edge.*comments=False"),
        ("%x ann\nann bob\nbob ann\n", "line 1: .*comments=False"),
        ("1,17\n#ai,17\n", "line 2: .*comments=False"),
        ("#ai,#ml\n", "no edges.*comments=False"),
        ("4 5\n1 2\n2 3\n3 4\n4 1\n1 3\n", "line 1: '4 5' is ambiguous.*skip_lines=1.*header=False"),
        ("5 4\n1 2\n2 3\n3 4\n4 1\n1 3\n", "'5 4' is ambiguous"),
        ("9 2\n0 1\n1 2\n", "'9 2' is ambiguous"),
        ("3 2\n10 20\n20 30\n", "'3 2' is ambiguous"),
        ("3 3 2\n1 2 0.5\n2 3 1\n", "'3 3 2' is ambiguous"),
        ("1 2 1289241911.72836\n", "may be a time.*weighted=True"),
        ("1 2 1.289e9\n2 3 0\n", "may be a time"),
        ("1 2 20240131\n", "may be a time"),
        ("1 2 1999\n2 3 2004\n", "may be a time"),
        ("# src dst hour\n1 2 13\n", "titled 'hour'"),
        ("1 2 {'value': 3}\n", "attribute 'value'.*weighted=True"),
        ("1 2 {'weight': 'heavy'}\n", "line 1: the weight 'heavy'"),
        ("1 2 {'weight': 3}\n2 3\n", "line 2: .*dict"),
        ("1 2\n2 {}\n3 {}\n", "line 2: .*adjacency list"),
        ("1.23457E+11,1.23458E+11\n", "has been rounded"),
        ("1 2 1e-400\n", "too small"),
        ("1 2 1e-50\n1 3 3e-50\n2 1 1\n3 1 1\n", "1e-50, which float32 cannot hold"),
        ("# Karate club, undirected\n1 2\n", "line 1: .*directed=False"),
        ("Source,Target,Type\n1,2,Undirected\n2,3,\n", "line 3: .*directed=True"),
        ("target,regulator\n1,2\n", "title their columns source and target"),
        ("Source,Type,Weight\n1,Undirected,2\n", "title their columns source and target"),
        ("# Nodes: 3 Edges: 3\n1 2\n2 3\n", "declare 3 edges, but only 2"),
        ("% sym unweighted\n% 3 3 3\n1 2\n", "declare 3 edges, but only 1"),
        (PATTERN + "%3 3 9\n1 2\n", "line after the comments must count the rows"),
        (PATTERN.replace("general", "symmetric") + "2 2 2\n1 2\n2 1\n", "lists one triangle.*'general'"),
        (PATTERN.replace("pattern", "integer") + "1 1 2\n" + "1 1 2000000000\n" * 2, "4000000000, which int32"),
        ("1 2\n".encode("utf-16-le"), "NUL bytes.*--encoding"),
    ],
)
def test_refusals(edges, text, message):
    with pytest.raises(ValueError, match=message):
        edges(text)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compressed_files(edges, compress):
    data = compress(b"1 2\n1 3\n")
    assert edges(data) == ONE_WAY
    with pytest.raises(ValueError, match="cut short"):
        edges(data[:-9])


def test_archives_are_named(edges):
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("a.txt", "1 2\n")
    with tarfile.open(fileobj=tarred, mode="w:bz2") as archive:
        archive.addfile(tarfile.TarInfo("out.a"))
    for name, file in {"zip": zipped, "tar": tarred}.items():
        with pytest.raises(ValueError, match=f"a {name} archive; unpack"):
            edges(file.getvalue())


def test_what_numpy_saves_comes_back(edges):
    np.savetxt(text := io.StringIO(), [[1, 2, 0.5], [2, 3, 2e9]], header="source target weight")
    assert edges(text.getvalue()) == {(1, 2): 0.5, (2, 3): 2e9}
