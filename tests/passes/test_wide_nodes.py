"""Work is linear in one node's operands and outputs. It is counted in Python calls, which are not noisy."""

import cProfile
import pstats

import numpy as np
import pytest

from onnxpass import PassError, Pipeline
from onnxpass.graph.scopes import Frame, set_scope
from onnxpass.passes import Optimize
from onnxpass.passes.extract import extract
from onnxpass.passes.infer_shapes import Annotate
from tests.passes.optimizing import as_bytes, floats, parse, rewritten

# {s} and {u} are lists of names, and each node in [brackets] is repeated for every index.
GRAPHS = {
    "identities": "{s} = Split<num_outputs={n}>(x) [u# = Identity(s#)] y = Concat<axis=0>({u})",
    "dead": "{s} = Split<num_outputs={n}>(x) [u# = Neg(s#)] y = Neg(s{last})",
    "constant": "{s} = Split<num_outputs={n}>(w) [u# = Neg(s#)] c = Concat<axis=0>({u}) y = Add(x, c)",
    "sequence": "{s} = Split<num_outputs={n}>(x) q = SequenceConstruct({s}) "
    "[u# = SequenceAt(q, zero)] y = Sum({u})",
    "sizes": "[u# = Shape(x)] c = Concat<axis=0>({u}) y = Cast<to=1>(c)",
    "weights": "y = local.Join({weights})",
}
JOIN = "Join ({s}) => (y) {{ [u# = Transpose(s#)] y = Concat<axis=0>({u}) }}"
STEPS = {
    "optimize": Pipeline("optimize"),
    "functions": Pipeline("restore-names,to-functions{Block},inline-functions"),
    "extract": lambda model: extract(model, "block"),
}


def wide(kind, count):
    def spelled(text):
        lists = {key: ",".join(f"{key[0]}{i}" for i in range(count)) for key in ("s", "u", "weights")}
        before, _, rest = text.format(n=count, last=count - 1, **lists).partition("[")
        repeated, _, after = rest.partition("]")
        return before + " ".join(repeated.replace("#", str(i)) for i in range(count)) + after

    weights = {f"w{i}": floats(2) for i in range(count)} if kind == "weights" else {"w": floats(count)}
    graph = f"(float[{count}] x) => (float[?] y) {{ {spelled(GRAPHS[kind])} }}"
    model = parse(graph, *[spelled(JOIN)] * (kind == "weights"), zero=np.int64(0), **weights)
    for node in model.graph:
        set_scope(node, (Frame("", "net.Net"), Frame("block", "net.Block")))
    return model


def calls(step, model):
    profile = cProfile.Profile()
    profile.runcall(step, model)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("kind", GRAPHS)
def test_four_times_the_operands_take_four_times_the_work(kind, step):
    STEPS[step](wide(kind, 2))  # Imports and caches.
    small, large = (calls(STEPS[step], wide(kind, count)) for count in (70, 280))
    assert large < 4.2 * small


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_wide_node_is_rewired_rightly(kind):
    model = wide(kind, 40)
    rewritten(Optimize(), model)
    assert all(isinstance(node.inputs, tuple) for node in model.graph)


def test_a_failure_puts_a_wide_node_back(monkeypatch):
    monkeypatch.setattr(Annotate, "rewrite", lambda self, rewriter, node: node.op_type == "Concat" and 1 / 0)
    model = wide("identities", 40)
    before = as_bytes(model)
    with pytest.raises(PassError):
        Optimize()(model)
    assert as_bytes(model) == before
    assert isinstance(model.graph[-1].inputs, tuple)
