"""The kinds of model that `logit` fits, and the options that each supports."""

from collections.abc import Collection
from typing import Literal

from torchlogit.common.errors import InputError
from torchlogit.inference.formula.group_syntax import GroupSyntax

type ModelKind = Literal["plain", "ordinal", "conditional", "fixed", "mixed"]

MODEL_DESCRIPTIONS: dict[ModelKind, str] = {
    "plain": "a binary or multinomial model",
    "ordinal": "an ordinal model",
    "conditional": "a conditional model (strata)",
    "fixed": "a model with fixed effects",
    "mixed": "a model with random effects",
}
COUNTS, MULTICLASS = "cbind(successes, failures)", "more than two classes"
SAMPLING_WEIGHTS, HC3 = "sampling weights", "cov='HC3'"
_SURVEY = SAMPLING_WEIGHTS, "survey_strata"

SUPPORTED_OPTIONS: dict[ModelKind, tuple[str, ...]] = {
    "plain": ("weights", "offset", "cov", HC3, "cluster", *_SURVEY, "firth", COUNTS, MULTICLASS),
    "ordinal": ("weights", "offset", "cov", "cluster", *_SURVEY, MULTICLASS),
    "conditional": ("weights", "offset", "cov", "cluster", *_SURVEY, COUNTS),
    "fixed": ("weights", "offset", "cov", "cluster", *_SURVEY, "bias_correction", COUNTS),
    "mixed": ("weights", "offset", "quadrature_points", COUNTS),
}


def select_model_kind(syntax: GroupSyntax, is_ordinal: bool) -> ModelKind:
    """Return the kind of model that the formula and `ordinal` describe."""
    requested: dict[ModelKind, object] = {
        "ordinal": is_ordinal,
        "conditional": syntax.strata,
        "fixed": syntax.fixed,
        "mixed": syntax.random,
    }
    kinds = [kind for kind, is_requested in requested.items() if is_requested]
    if len(kinds) > 1:
        raise InputError(
            f"{MODEL_DESCRIPTIONS[kinds[0]].capitalize()} cannot also be "
            f"{MODEL_DESCRIPTIONS[kinds[1]]}. Use one of ordinal, strata(g), | g and (1 | g). "
            "A factor with few levels can be an ordinary term, C(g), in any model."
        )
    return kinds[0] if kinds else "plain"


def _join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def validate_options(kind: ModelKind, used_options: Collection[str]) -> None:
    """Raise for the first of the `used_options` that this `kind` of model does not support."""
    supported = SUPPORTED_OPTIONS[kind]
    for option in (x for x in used_options if x not in supported):
        models = [MODEL_DESCRIPTIONS[x] for x, row in SUPPORTED_OPTIONS.items() if option in row]
        raise InputError(
            f"{MODEL_DESCRIPTIONS[kind].capitalize()} does not support {option}. It supports "
            f"{_join_words(list(supported))}. Use {option} with {' or '.join(models)}."
        )
