"""Each function and operator of a formula, against values from R 4.2.2."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from torchlogit import InputError, logit

# The coefficients of glm(y ~ TERMS, binomial) on `frame`, and its log odds for NEW_ROWS.
# R has no exp2 or exp10, which were defined as 2^x and 10^x.
R_RESULTS = {
    "log(z)": ([-0.0284862, -0.01794783], [-0.02208466, -0.04820392]),
    "log(z, 10)": ([-0.0284862, -0.04132642], [-0.02208466, -0.04820392]),
    "log(z, base=2)": ([-0.0284862, -0.01244049], [-0.02208466, -0.04820392]),
    "log2(z)": ([-0.0284862, -0.01244049], [-0.02208466, -0.04820392]),
    "log10(z)": ([-0.0284862, -0.04132642], [-0.02208466, -0.04820392]),
    "log1p(z)": ([-0.005813743, -0.03145568], [-0.02250501, -0.04942057]),
    "log1p(x > 0)": ([-0.8708284, 2.443967], [-0.8708284, 0.8232003]),
    "exp(x)": ([-0.4773144, 0.1983863], [-0.4610299, 0.8490753]),
    "exp2(x)": ([-0.6416426, 0.3992686], [-0.5710613, 0.8484804]),
    "exp10(x)": ([-0.2627019, 0.01232356], [-0.2626629, 0.7161936]),
    "sqrt(z)": ([0.004784964, -0.03209633], [-0.02206875, -0.0508075]),
    "abs(x)": ([-0.04225702, 0.007051057], [-0.02462938, -0.02886001]),
    "I(-x^2)": ([0.004592092, 0.0190691], [-0.1145898, -0.06424738]),
    "scale(z)": ([-0.03333734, -0.01058305], [-0.0214687, -0.05535251]),
    "scale(z, center=FALSE)": ([-0.01115623, -0.02466044], [-0.0214687, -0.05535251]),
    "scale(z, scale=F)": ([-0.03333734, -0.01473209], [-0.0214687, -0.05535251]),
    "scale(z, center=1, scale=4)": ([-0.02588833, -0.05892837], [-0.0214687, -0.05535251]),
    "poly(x, 3)": ([-0.03726554, 6.132623, -0.3496432, -0.8161504], [-0.6940863, 0.6189579]),
    "poly(x, 2, raw=TRUE)": ([0.009064166, 0.3985169, -0.02310657], [-1.131644, 0.6828315]),
    "cbind(x, z)": ([-0.01667092, 0.3981491, -0.01223268], [-1.020607, 0.7031144]),
    "x + offset(log(z))": ([-0.3115871, 0.4320303], [-1.748338, 1.607883]),
    "ns(x, 1)": ([-0.8314432, 1.986365], [-1.03054, 0.7214441]),
    "ns(x, 3)": ([-0.7539738, 1.367516, 1.465784, 1.287123], [-0.8000506, 0.6078913]),
    "ns(x, knots=c(0.8, -0.5))": (
        [-0.6733297, 1.651082, 1.197683, 1.264462],
        [-0.6226802, 0.5426031],
    ),
    "ns(x, df=3, Boundary.knots=c(-1.5, 1))": (
        [-0.7372802, 1.261931, 1.100514, 1.371803],
        [-0.5075834, 0.6008577],
    ),
    "ns(x, knots=0, Boundary.knots=c(-3, 3))": (
        [-1.344248, 3.032998, 1.748103],
        [-1.106992, 0.6888456],
    ),
    "0 + ns(x, 3, intercept=TRUE)": ([0.4354889, -0.2931811, 1.253721], [-1.090418, 0.6936851]),
    "bs(x)": ([-0.770059, 0.01303546, 1.608635, 1.374881], [-0.6940863, 0.6189579]),
    "bs(x, 4)": ([-0.921241, 0.7113736, 0.05444109, 2.209386, 1.37554], [-1.681103, 0.5647418]),
    "bs(x, knots=c(0.8, -0.5), degree=1)": (
        [-0.5238945, -0.4566931, 1.65913, 0.9182298],
        [-0.3716555, 0.4559772],
    ),
    "bs(x, df=3, degree=2, Boundary.knots=c(-1.5, 1))": (
        [-0.7271419, 0.0689708, 1.083184, 1.255364],
        [-0.5528718, 0.5974338],
    ),
    "factor(k)": ([-0.1000835, 0.1000835, 0.1000835], [0, -0.1000835]),
    "as.factor(k)": ([-0.1000835, 0.1000835, 0.1000835], [0, -0.1000835]),
    "factor(g, c('c', 'a', 'd', 'b'))": (
        [0.4054651, -0.5389965, -1.098612, -0.1372011],
        [-0.6931472, 0.268264],
    ),
    "factor(k, levels=c(7, 2, 1, 0))": ([0, 0, -0.1000835], [0, -0.1000835]),
    "factor(k, labels=c('z', 'y', 'x'))": ([-0.1000835, 0.1000835, 0.1000835], [0, -0.1000835]),
    "factor(k, c(2, 1, 0), c('u', 'v', 'v'))": ([0, -0.05001042], [0, -0.05001042]),
    "factor(k, ordered=TRUE)": ([-0.03336115, 0.07076969, -0.0408589], [0, -0.1000835]),
    "relevel(factor(g), ref='c')": (
        [0.4054651, -0.5389965, -0.1372011, -1.098612],
        [-0.6931472, 0.268264],
    ),
    "relevel(factor(g), 3)": (
        [0.4054651, -0.5389965, -0.1372011, -1.098612],
        [-0.6931472, 0.268264],
    ),
    "relevel(factor(k), '1')": ([0, -0.1000835, 0], [0, -0.1000835]),
    "C(factor(g), contr.sum)": (
        [-0.03823737, -0.09529402, 0.3065014, 0.4437025],
        [-0.6931472, 0.268264],
    ),
    "C(factor(g), 'contr.sum')": (
        [-0.03823737, -0.09529402, 0.3065014, 0.4437025],
        [-0.6931472, 0.268264],
    ),
    "C(factor(g), sum)": ([-0.03823737, -0.09529402, 0.3065014, 0.4437025], [-0.6931472, 0.268264]),
    "C(factor(g), contr.sum(4))": (
        [-0.03823737, -0.09529402, 0.3065014, 0.4437025],
        [-0.6931472, 0.268264],
    ),
    "C(factor(g), contr.helmert)": (
        [-0.03823737, 0.2008977, 0.1126996, -0.2183033],
        [-0.6931472, 0.268264],
    ),
    "C(factor(g), 'contr.poly')": (
        [-0.03823737, -0.3447226, -0.7502038, -0.2171712],
        [-0.6931472, 0.268264],
    ),
    "C(factor(g), contr.SAS)": (
        [-0.6931472, 0.5596158, 0.9614112, 1.098612],
        [-0.6931472, 0.268264],
    ),
    "C(factor(g), contr.treatment(4))": (
        [-0.1335314, 0.4017954, 0.5389965, -0.5596158],
        [-0.6931472, 0.268264],
    ),
    "C(factor(k), contr.treatment(3, base=2))": ([0, -0.1000835, 0], [0, -0.1000835]),
    "C(factor(k), contr.treatment, base=2)": ([0, -0.1000835, 0], [0, -0.1000835]),
    "cut(x, c(-Inf, -1, 0.5, Inf))": ([-0.2451225, -0.5533852, 0.8204866], [-0.2451225, 0.5753641]),
    "cut(k, c(0, 1, 2), include.lowest=TRUE)": ([-0.05001042, 0.05001042], [0, -0.05001042]),
    "cut(k, c(0, 1, 2), right=FALSE, include.lowest=TRUE)": (
        [-0.1000835, 0.1000835],
        [0, -0.1000835],
    ),
    "cut(x, c(-9, -5, 0, 9), labels=c('u', 'w', 'v'))": (
        [-0.8708284, 1.694029],
        [-0.8708284, 0.8232003],
    ),
    "cut(x, c(-9, 0, 1, 9), labels=FALSE)": ([-1.139395, 0.6072864], [-0.5321087, 0.6824641]),
    "cut(k, 2)": ([-0.05001042, 0.05001042], [0, -0.05001042]),
    "ifelse(x > 0, log(x), 0)": ([-0.01472054, -0.6612461], [-0.01472054, -0.439144]),
    "ifelse(b, x, z)": ([-0.2063903, 0.1926018], [-0.6878948, 0.3714151]),
    "ifelse(x > 0, 'up', 'Down')": ([-0.8708284, 1.694029], [-0.8708284, 0.8232003]),
    "ifelse(g == 'a', 'one', ifelse(k == 1, 'two', 'three'))": (
        [-0.1335314, 0.1335314, 0.1335314],
        [0, 0],
    ),
    "I(x > 0 & b)": ([-0.2411621, 1.339774], [-0.2411621, -0.2411621]),
    "I(x > 0 & z < 2)": ([-0.2732933, 0.743297], [-0.2732933, -0.2732933]),
    "I(x > 1 | z < 2 & b)": ([-0.2468601, 0.4059248], [0.1590647, 0.1590647]),
    "I(!b & k)": ([0.05556985, -0.2226239], [0.05556985, 0.05556985]),
    "I(!x > 0)": ([0.8232003, -1.694029], [-0.8708284, 0.8232003]),
    "I((k & b) + x)": ([-0.143302, 0.4047224], [-0.7503856, 0.6256707]),
    "I(log(x) > 0 & x > 0)": ([-0.1502822, 0.3509529], [-0.1502822, 0.2006707]),
    "(x + z + b)^3": (
        [
            -0.1056938,
            0.6511218,
            0.02330892,
            0.4195883,
            -0.1873137,
            -0.6073336,
            -0.2252157,
            0.4230002,
        ],
        [-0.3493623, 0.1336763],
    ),
    "x * z - x:z": ([-0.01667092, 0.3981491, -0.01223268], [-1.020607, 0.7031144]),
    "b / x": ([-0.05556985, 0.07198311, 0.4241952], [-1.044075, -0.05556985]),
}
NEW_ROWS = {"x": [-2.5, 1.9], "z": [0.7, 3], "k": [2, 0], "b": [1, 0], "g": ["d", "b"]}


@pytest.fixture
def frame():
    index = np.arange(120)
    return pd.DataFrame(
        {
            "x": 2 * np.sin(index),
            "z": 1.5 + np.cos(3 * index),
            "k": index % 3,
            "b": (index % 5 < 2).astype(int),
            "g": np.array(list("abcd"))[index // 2 % 4],
            "y": np.sin(index) + 2 * np.sin(7 * index) > 0,
        }
    )


@pytest.mark.parametrize("terms", R_RESULTS)
def test_coefficients_and_predictions_match_r(frame, terms):
    result, (coefficients, log_odds) = logit(f"y ~ {terms}", frame), R_RESULTS[terms]
    assert_allclose(result.coef, coefficients, rtol=1e-6, atol=1e-9)
    assert_allclose(result.predict_interval(NEW_ROWS).link, log_odds, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("cr(x, df=4, constraints='center')", -78.4739981171766),  # mgcv's s(bs="cr", k=5).
        ("cs(x, df=4, constraints='center')", -78.4739981171766),
        ("cc(x, df=3, constraints='center')", -80.5740697201963),  # mgcv's s(bs="cc", k=5).
        ("ns(np.maximum(x, 0), 4)", -78.8507207899617),  # Knots on the boundary.
    ],
)
def test_spline_log_likelihood_matches_r(frame, terms, expected):
    assert logit(f"y ~ {terms}", frame).loglik == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terms", "equivalent"),
    [
        ("center(z)", "scale(z, scale=FALSE)"),
        ("standardize(z)", "I(scale(z) * sqrt(120 / 119))"),
        ("C(k, [[1, 0], [0, 1], [-1, -1]])", "C(k, contr.sum)"),
        ("0 + C(k, [[1, 0], [0, 1], [-1, -1]])", "0 + C(k)"),
        ("C(g, Sum)", "C(g, contr.sum)"),
        ("C(g, Helmert)", "C(g, contr.helmert)"),
        ("C(g, Poly)", "C(g, contr.poly)"),
        ("C(g, Treatment('c'))", "relevel(g, 'c')"),
        ("C(k, contr.treatment(base=2))", "relevel(k, 2)"),
        ("bs(x, 4, lower_bound=-3, upper_bound=3)", "bs(x, 4, Boundary.knots=c(-3, 3))"),
        ("cut(x, c(-Inf, np.quantile(x, [0.5]), Inf))", "I(x > x.median())"),
        ("relevel(cut(x, c(-9, 0, 9)), '(0,9]')", "I(x <= 0)"),
    ],
)
def test_equivalent_terms_have_equal_coefficients(frame, terms, equivalent):
    assert_allclose(logit(f"y ~ {terms}", frame).coef, logit(f"y ~ {equivalent}", frame).coef)


@pytest.mark.parametrize("name", ["contr.diff", "Diff"])
def test_difference_contrasts_match_mass(frame, name):
    expected = [-0.0382373696, 0.4017953792, 0.1372011215, -1.0986122887]
    assert_allclose(logit(f"y ~ C(g, {name})", frame).coef, expected)


def test_cut_labels_match_r(frame):
    terms = logit("y ~ 0 + cut(x, 3)", frame).terms
    assert terms == [f"cut(x, 3)[{x}]" for x in ("(-2,-0.667]", "(-0.667,0.667]", "(0.667,2]")]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("sqrt(z, x)", "positional argument"),
        ("poly(k, 3)", "less than the 3 distinct values"),
        ("poly(x, z)", "degree must be one integer"),
        ("ns(x, knots=c(5))", "between the boundary knots"),
        ("ns(x, 1000000)", "df must be one integer from 1 to 3,000"),
        ("cut(x, c(0, 0, 1))", "breaks must be distinct"),
        ("cut(x, c(0, 1))", "missing value in row 0"),
        ("factor(g, c('a', 'b'))", "missing value in row 4"),
        ("factor(g, labels=c('a', 'b'))", "each of the 4 levels"),
        ("C(g, 'contr.total')", "not one of contr.SAS"),
        ("C(g, c('d', 'c', 'b', 'a'))", "pass levels="),
        ("C(k + 1, contr.treatment(3))", "both the number of levels and a level"),
        ("relevel(factor(k), ref=2)", "ref=2 is ambiguous"),
        ("I(k == 1 | 2)", "constant 2 is not a condition"),
        ("I(g & b)", "'a' is neither true nor false"),
        ("I(log(x) > 0)", "missing value in row 4"),
        ("ifelse(sqrt(x) > 1, 1, 0)", "is nan in row 4"),
        ("lag(x)", "is nan in row 0"),
        ("x - offset(z)", r"must be added with \+"),
        ("x * offset(z)", "no interaction"),
    ],
)
def test_invalid_arguments_raise(frame, terms, message):
    with pytest.raises(InputError, match=message):
        logit(f"y ~ {terms}", frame)
