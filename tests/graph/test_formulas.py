import pytest

from onnxpass.graph.formulas import evaluate_formula, names_in


@pytest.mark.parametrize(
    ("formula", "size"),
    [("seq", 3), (" past + 2*seq", 11), ("-seq + past", 2), ("(past + 1)//2", 3), ("7", 7)],
)
def test_a_formula_has_its_value(formula, size):
    assert evaluate_formula(formula, {"past": 5, "seq": 3}) == size


@pytest.mark.parametrize(
    "text",
    [
        "",
        "?",
        "2in seq",
        "batch size",
        "other + 1",
        "seq//0",
        "9**9**9",
        "print(seq)",
        "seq\0",
        "seq+" * 999 + "1",
    ],
)
def test_other_text_has_none(text, recwarn):
    assert evaluate_formula(text, {"seq": 3}) is None and not recwarn


def test_the_names_in_a_formula():
    assert names_in("2*s7 + past_len + s7 + 10") == ["past_len", "s7"]
