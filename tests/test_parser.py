import math

import numpy as np
import pytest
import sympy
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lossmith.algebra.emit import evaluate
from lossmith.algebra.notation import Text
from lossmith.algebra.parser import MAX_DEPTH, MAX_LENGTH, parse
from lossmith.algebra.symbolic import lower
from lossmith.errors import InputError

X, Y = sympy.symbols("x y", real=True)
NAMES = {"x": X, "y": Y}
FUNCTIONS = "abs exp log sqrt floor ceil sign sin tan asin atanh cosh gamma lgamma log1p expm1 erf sigmoid stirling"

leaves = st.sampled_from(["x", "y", "0", "1", "2", "-1", "0.5", "700", "1e300", "1e-300", "10**9", "pi", "inf", "nan"])
expressions = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+ - * / ** % < <= == != and or".split()), inner),  # noqa: SIM905
        st.builds("{}({})".format, st.sampled_from([*FUNCTIONS.split(), "-", "not "]), inner).map("({})".format),
        st.builds("{}({}, {})".format, st.sampled_from(["max", "min", "lbeta", "logsumexp"]), inner, inner),
        st.builds("where({}, {}, {})".format, inner, inner, inner),
    ),
    max_leaves=8,
)


def value_or_refusal(text):
    try:
        expression = parse(text, NAMES)
        lower(expression)
    except InputError:
        return None
    assert isinstance(expression, sympy.Expr)
    assert expression.free_symbols <= {X, Y}
    return expression


@given(st.text(max_size=30) | st.text("xy01.e+-*/^()<>=,'\"`_ \n#\\[]:j", max_size=20))
@example("\x00")
@example("x)+(y")
@example("_0")
@example("1" * 4_500)
@settings(max_examples=100)
def test_any_text_gives_an_expression_or_our_error(text):
    value_or_refusal(text)


@given(expressions)
@settings(max_examples=150)
def test_any_well_formed_expression_gives_a_result_or_our_error(text):
    value_or_refusal(text)


@given(expressions.map(lambda text: text.replace("300", "3")))
@settings(max_examples=100)
def test_written_text_reads_back_with_the_same_values(text):
    expression = value_or_refusal(text)
    if expression is not None and not expression.has(sympy.I, sympy.zoo):
        at = {X: np.array([-1.3, 0.4, 2.2]), Y: np.array([0.7, 1.9, -0.6])}
        before = evaluate(expression, at)
        tame = np.abs(before) < 1e100
        after = evaluate(parse(Text().write(expression), NAMES), at)
        np.testing.assert_allclose(after[tame], before[tame], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9**9",
        "exp(exp(exp(exp(9))))",
        "gamma(10**9)",
        "exp(x + 10**9*log(3))",
        "(2**x)**(10**9/x)",
        "2**(x + 10**12)",
        "(3*x)**(10**9)",
        "x" + " + x" * MAX_LENGTH,
        "-" * 2 * MAX_DEPTH + "x",
        "where(" + " + ".join(f"(x < {k}*y)" for k in range(40)) + " > 3, 1, 0)",
    ],
    ids=lambda text: text[:25],
)
def test_expressions_that_would_run_for_ever_are_refused(text):
    with pytest.raises(InputError, match="too large|out of range|limit|too intricate"):
        parse(text, NAMES)


@pytest.mark.parametrize("text", ["x.real[0]", "open('f')", "[x]", "(lambda: 1)()", "'a'", "x @ y", "log(x=1)", "1j"])
def test_python_beyond_the_language_is_refused(text):
    with pytest.raises(InputError):
        parse(text, NAMES)


def test_any_word_may_be_a_name_and_comparisons_count():
    names = {name: sympy.Symbol(name, real=True) for name in ("beta", "E", "lambda", "a b")}
    expression = parse("beta^2 + E*(lambda == 0) + `a b` + pi", names)
    assert evaluate(expression, dict(zip(names.values(), (3, 5, 0, 7), strict=True))) == pytest.approx(21 + math.pi)


@pytest.mark.parametrize(
    ("text", "remedy"), [("offset(log(x))", "offset='"), ("Q('a b')", "back-ticks"), ("ns(x, df=3)", "smooth")]
)
def test_a_function_of_r_or_statsmodels_is_met_with_what_replaces_it(text, remedy):
    with pytest.raises(InputError, match=remedy):
        parse(text, {})
