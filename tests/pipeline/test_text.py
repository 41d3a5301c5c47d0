import random

import onnx_ir as ir
import pytest
from onnx_ir.passes import common

from onnxpass import InputError, Pipeline, passes
from onnxpass.modules.selectors import Selector
from onnxpass.units import parse_size

CANONICAL = "fold-constants{max_growth=1000000},to-functions{select=[Attention,MLP=Feed],share=exact}"


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL,
        " fold_constants { max-growth = 1 MB } , "
        "ToFunctions{ select=[ Attention, MLP=Feed ] , share = exact }, ",
        "\ufeff# mine\r\nfold-constants{max_growth=1MB}  # first\r\n"
        'to-functions{\r\n select="Attention,MLP=Feed" # both\r\n share=exact\r\n}\r\n',
        "fold-constants{1mb} to-functions{select=Attention,'MLP=Feed' share=exact}",
    ],
)
def test_text_as_people_type_it(text):
    assert str(Pipeline(text)) == CANONICAL


def test_python_prints_as_text_that_parses_back():
    pipeline = Pipeline(
        passes.ToFunctions(["layers.[0-3]", "a b"], domain="x,{y}\"'#"),
        passes.SetDims({"batch": 1, "a + b": 2}),
        passes.Rename({"x:0": "in put"}),
        Pipeline(passes.Optimize(exact=True), common.LiftConstantsToInitializersPass(size_limit=3), repeat=4),
        ir.passes.Sequential(passes.InlineFunctions()),
    )
    again = Pipeline(str(pipeline))
    assert str(again) == str(pipeline)
    assert again.passes[:3] == pipeline.passes[:3]
    assert (again.passes[3].repeat, again.passes[3].passes[1].size_limit) == (4, 3)


def test_pairs_need_no_key():
    assert Pipeline("set-dims{batch=1, seq=8}").passes == (passes.SetDims("batch=1,seq=8"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "optimize,\n  fold-constant",
            "2:3: there is no pass 'fold-constant'; did you mean 'fold-constants'?",
        ),
        ("to-functions{selct=A}", "1:14: to-functions has no option 'selct'; did you mean 'select'?"),
        ("to-functions", "1:1: to-functions needs its option select"),
        ("to-functions{select=A,share=all}", "1:23: to-functions: option share takes parameters"),
        ("to-functions{select=A,select=B}", "given twice"),
        ("fold-constants{max_growth=lots}", "is not a size"),
        ("optimize{exact=true", "1:9: this '{' is never closed"),
        ("optimize(exact=true)", "options go in braces"),
        ("merge-functions{x=1}", "takes no options"),
        ("repeat", "needs passes in parentheses"),
        ("repeat{max=0}(optimize)", "from 1 to"),
        ("repeat{max=100}(repeat{max=100}(optimize))", "from 1 to"),
        ("repeat(" * 5000, "nest more than"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_say_where_and_what(text, message):
    with pytest.raises(InputError) as error:
        Pipeline(text)
    assert message in str(error.value)


def test_fuzzed_text_is_refused_or_round_trips():
    rng, accepted = random.Random(0), 0
    pieces = [
        *"{}[](),=#\"' \n*.1\\",
        "\r\n",
        "\0",
        "é",
        "repeat",
        "max",
        "select",
        "A",
        "1MB",
        "set-dims",
        "rename",
    ]
    for _ in range(3000):
        text = list(rng.choice([CANONICAL, "repeat{max=2}(optimize,rename{a=b})", "set-dims{a=1}"]))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text) + 1)
            text[start : start + rng.randint(0, 2)] = [rng.choice(pieces)]
        try:
            printed = str(Pipeline("".join(text)))
        except InputError as error:
            assert "\n" not in str(error)
        else:
            accepted += 1
            assert str(Pipeline(printed)) == printed
    assert accepted > 100


@pytest.mark.parametrize("parse", [parse_size, Selector.parse])
def test_fuzzed_words_raise_nothing_else(parse):
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        try:
            outcomes.add(
                parse("".join(rng.choices("0123456789.eE-_ KMGiB=*[²٣", k=rng.randint(0, 6)))) is None
            )
        except InputError:
            outcomes.add("refused")
    assert outcomes == {False, "refused"}


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("600KB", 600_000), ("1.5 GiB", 3 << 29), ("2g", 2 * 10**9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_types_and_consumers_take_their_usual_short_names():
    full = "convert-precision{type=bfloat16},target{consumer=tensorrt}"
    assert str(Pipeline("convert-precision{BF16},target{trt}")) == full
