"""Outlining random graphs with random nested scopes, and inlining them again."""

import collections
import random

import pytest

from onnxpass.framework.prover import Numbering
from onnxpass.graph.walking import all_nodes
from onnxpass.passes import InlineFunctions, MergeFunctions, ToFunctions
from onnxpass.testing import parse_model
from tests.support import apply_exactly, op_types, serialized

CLASSES = {"": "m.Net", "a.*": "m.Outer", "a.*.b.*": "m.Middle", "a.*.b.*.c": "m.Inner", "a.*.c": "m.Inner"}
CONSTANTS = (
    "float[2,2] w0 = {1,2,0,-1}, float[2,2] w1 = {0.5,0,1,1}, float k0 = {0.5}, float k1 = {-2}, "
    "int64[1] two = {2}, int64[1] rest = {-1}, bool yes = {1}, bool no = {0}"
)
BRANCH = "{side}_branch = {side} () => (float[N,2] {out}_{side}) {{{{ {out}_{side} = {op} }}}}"
STATEMENTS = [
    "{out} = Sin({p})",
    "{out} = Sub({p}, {q})",
    "{out} = Mul({p}, k{bit})",
    "{out} = MatMul({p}, w{bit})",
    "{out} = LeakyRelu<alpha=0.{bit}5>({p})",
    "{out} = Identity({p})",
    "{out} = Reshape({p}, {size})",
    "{out}_t = Transpose(w{bit}); {out} = MatMul({p}, {out}_t)",
    "{out}_l, {out}_r = Split<axis=1, num_outputs=2>({p}); {out} = Concat<axis=1>({out}_r, {out}_l)",
    "{out}_n = Shape<end=1>({p}); {out}_s = Concat<axis=0>({out}_n, two); {out} = Reshape({q}, {out}_s)",
    "{out} = If({flag}) <"
    + BRANCH.format(side="then", out="{out}", op="Add({p}, {q})")
    + ", "
    + BRANCH.format(side="else", out="{out}", op="Mul({q}, k{bit})")
    + ">",
]


def random_model(seed):
    """A few layers from one recipe, each now and then mutated, rewired or given another module's label."""
    rng = random.Random(seed)
    places = ["", ".c", ".b.0", ".b.0.c", ".b.1", ".b.1.c"]
    recipe = [
        (rng.choice(places), rng.choice(STATEMENTS), rng.randint(1, 3), rng.randint(1, 4)) for _ in range(7)
    ]
    recipe.sort(key=lambda step: step[0] if rng.random() < 0.8 else "")
    noise = rng.choice([0, 0.05, 0.3])
    values, sizes, lines = ["x"] * 4, ["s"], ["n = Shape<end=1>(x)", "s = Concat<axis=0>(n, rest)"]
    for layer in range(rng.randint(2, 4)):
        for place, statement, first, second in recipe:
            path = f"a.{layer}{place}"
            if rng.random() < noise:
                path = rng.choice(["", "lost", f"a.{rng.randrange(4)}{rng.choice(places)}"])
            if rng.random() < noise:
                statement, second = rng.choice(STATEMENTS), rng.randint(1, len(values))
            out, flag = f"v{len(values)}", rng.choice(["yes", "no"])
            text = statement.format(
                out=out,
                p=values[-first],
                q=values[-second],
                bit=rng.randint(0, 1),
                flag=flag,
                size=rng.choice(sizes),
            )
            lines += [f'["{path}"] {part}' if path else part for part in text.split("; ")]
            values.append(out)
            sizes += [f"{out}_s"] if f"{out}_s" in text else []
    outputs = ", ".join(f"float[N,2] {name}" for name in sorted({values[-1], *rng.sample(values[4:], 3)}))
    model = parse_model(f"g (float[N,2] x) => ({outputs}) <{CONSTANTS}> {{ {' '.join(lines)} }}", CLASSES)
    for node in all_nodes(model):
        if "'lost'" in str(node.metadata_props) or node.graph is not model.graph:
            node.metadata_props.clear()
    return model, rng


@pytest.mark.parametrize("seed", range(120))
def test_outline_then_inline_is_the_identity(seed):
    model, rng = random_model(seed)
    original = model.clone()
    present = sorted(name for name in ("Outer", "Middle", "Inner") if name.encode() in serialized(model))
    for _ in range(2):
        select = rng.sample([*present, "auto"], rng.randint(1, len(present)))
        outline = ToFunctions(select, share=rng.choice(["parameters", "shapes", "exact"]))
        try:
            apply_exactly(outline, model)
        except ValueError as error:  # The module's only nodes were dead, and are gone.
            assert "no module matches" in str(error)
    apply_exactly(MergeFunctions(), model)
    apply_exactly(InlineFunctions(), model)

    numbering = Numbering()
    assert not model.functions
    assert numbering.difference(numbering.meaning(original), numbering.meaning(model)) is None
    before, after = (collections.Counter(op_types(m.graph)) for m in (original, model))
    assert after["If"] <= before["If"]
