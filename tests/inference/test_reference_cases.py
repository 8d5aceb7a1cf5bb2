"""`infer` and `logit` against R, on the reference cases in the shared directory."""

import importlib.util
import json
import warnings

import numpy as np
import pytest
from reference_data import SHARED

from torchlogit import CollinearityWarning, LogisticRegression, infer, logit

DIRECTORY = SHARED / "reference"
KINDS = "binary", "cluster", "collinear", "firth", "grouped", "interaction", "multinomial"
CASES = [
    path for kind in (*KINDS, "offset", "weights") for path in DIRECTORY.glob(f"{kind}_*.json")
]


def close(actual, expected):
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-5, atol=1e-12)


def build_fitters(path):
    """Return each interface's fit function and first five rows, and the case's extra columns."""
    spec = importlib.util.spec_from_file_location("cases", DIRECTORY / "load.py")
    spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))
    frame, X, y, extras, case = cases.load(path)
    firth, weights, offset = case["kind"] == "firth", extras.get("weights"), extras.get("offset")
    first_rows = {"data": X[:5], "offset": None if offset is None else offset[:5]}
    if "trials" in extras:
        X, weights = X.iloc[np.tile(X.index, 2)], np.r_[y * weights, (1 - y) * weights]
        y = np.repeat([1, 0], len(frame))

    def fit_matrix(**options):
        model = LogisticRegression(alpha=0, firth=firth).fit(X, y, weights, offset)
        return infer(model, X, y, sample_weight=weights, offset=offset, **options)

    def fit_formula(**options):
        counts = case["prepare"].get("weights")
        return logit(case["formula"], frame, weights=counts, firth=firth, **options)

    return {"infer": (fit_matrix, first_rows), "logit": (fit_formula, {"data": frame[:5]})}, extras


@pytest.mark.parametrize("interface", ["infer", "logit"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_matches_r(path, interface):
    case, (fitters, extras) = json.loads(path.read_text()), build_fitters(path)
    (fit, first_rows), expect = fitters[interface], case["expect"]
    with warnings.catch_warnings(
        record=True, action="always", category=CollinearityWarning
    ) as caught:
        result = fit()
    assert (result.terms, result.aliased) == (case["terms"], expect.get("dropped", []))
    assert bool(caught) == bool(result.aliased)

    names = [
        "coef",
        "se",
        "z",
        "p",
        "vcov",
        "nobs",
        "n_params",
        "loglik",
        "loglik_null",
        "loglik_penalized",
        "aic",
        "bic",
    ]
    measures = {name: lambda name=name: getattr(result, name) for name in names} | {
        "wald_ci": result.conf_int,
        "profile_ci": lambda: result.conf_int(method="profile"),
        "se_cluster_g": lambda: fit(cluster=extras["cluster"]).se,
        "penalized_lr_statistic": lambda: [
            result.lr_statistics[0],
            *result.lr_tests().statistic,
        ],
        **{f"se_hc{k}": lambda k=k: fit(cov=f"HC{k}").se for k in (0, 1, 3)},
    }
    if case["kind"] == "grouped" and interface == "logit":
        # The reference's sandwiches count trials. With cbind, each row is the unit.
        measures = {name: x for name, x in measures.items() if not name.startswith("se_hc")}
    if "penalized_lr_p" in expect:
        close(result.table(method="profile").columns["p"], expect["penalized_lr_p"])
    for name in measures.keys() & expect.keys():
        close(measures[name](), expect[name])

    if "lr_model" in expect:
        assert result.lr_model() == pytest.approx(expect["lr_model"], rel=1e-5, abs=0)
    tables = {"ame_dydx": result.marginal_effects}
    if interface == "logit":
        tables = {"ame": result.marginal_effects, "lr_tests": result.lr_tests}
    for name in tables.keys() & expect.keys():
        actual = tables[name]()
        assert sorted(actual.index) == sorted(expect[name])
        for term, values in expect[name].items():
            close(actual.loc[term, list(values)], list(values.values()))
    if "auc" in expect:
        close(result.auc(), [expect["auc"]["estimate"], expect["auc"]["se"], *expect["auc"]["ci"]])
    predicted, intervals = expect["predict_first5"], result.predict_interval(**first_rows)
    close(result.predict(**first_rows), predicted["prob"])
    for column, key in {"se": "prob_se", "link": "link", "link_se": "link_se"}.items():
        if key in predicted:
            close(intervals[column], predicted[key])
