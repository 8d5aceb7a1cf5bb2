"""`build_dataset` and the label encoder."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_table

from torchlogit import InputError
from torchlogit.data import Dataset, build_dataset, encode_labels, sum_class_weights

X, Y = make_table(90, 3, classes=3)
GRADES = np.array(["low", "medium", "high"])


def split_by_class(*arrays):
    """Return one chunk for each class, so that no chunk has all classes."""
    return [tuple(array[index == Y] for array in arrays) for index in range(3)]


@pytest.mark.parametrize("container", [np.asarray, torch.from_numpy])
def test_rows_in_memory_are_not_copied(container):
    values = X.copy()
    dataset = build_dataset(container(values), Y)
    values[5] = 7
    assert_array_equal(dataset.read_rows(np.array([5])), [[7, 7, 7]])


def test_chunks_and_arrays_give_the_same_classes_and_totals():
    weights, options = np.arange(90.0) % 4, {"class_weight": {"high": 3}}
    expected = build_dataset(X, GRADES[Y], sample_weight=weights, **options)
    actual = build_dataset(split_by_class(X, GRADES[Y], weights), **options)
    assert actual.classes.tolist() == expected.classes.tolist() == ["high", "low", "medium"]
    assert_allclose(actual.class_totals, expected.class_totals)
    assert actual.stream.positive_weight_count == len(expected.positive_weight_rows)
    assert sum(len(chunk.labels) for chunk in actual.iter_chunks()) == 90


@pytest.mark.parametrize("is_streamed", [False, True])
def test_class_order_numbers_the_classes(is_streamed):
    arguments = [split_by_class(X, GRADES[Y])] if is_streamed else [X, GRADES[Y]]
    dataset = build_dataset(*arguments, class_order=["absent", *GRADES])
    [chunk] = dataset.iter_chunks()
    assert dataset.classes.tolist() == GRADES.tolist()
    assert_array_equal(dataset.class_totals, np.bincount(Y))
    assert_array_equal(chunk.class_indices, np.sort(Y) if is_streamed else Y)


@pytest.mark.parametrize(
    ("class_order", "message"),
    [
        (["low", "high"], "'medium', which is not in class_order"),
        (["low", "low", "medium", "high"], "must list each class once"),
        ("low", "must list each class once"),
        (3, "class_order cannot be used"),
    ],
)
def test_an_invalid_class_order_raises(class_order, message):
    with pytest.raises(InputError, match=message):
        build_dataset(X, GRADES[Y], class_order=class_order)


def test_logit_count_sets_the_shape_of_the_offset():
    assert build_dataset(X, Y, offset=0.5).offsets.shape == (3, 90)
    assert build_dataset(X, Y, offset=X[:, 0], logit_count=1).offsets.shape == (1, 90)


def test_a_scalar_offset_in_a_chunk_applies_to_its_rows():
    y = Y > 0
    [chunk] = build_dataset([(X[:40], y[:40], None, 0.5), (X[40:], y[40:], None, 2)]).iter_chunks()
    assert_array_equal(chunk.offsets, [np.repeat([0.5, 2], [40, 50])])


def test_feature_names_replace_those_of_a_frame():
    frame = pd.DataFrame(X, columns=list("abc"))
    assert build_dataset(frame, Y).feature_names == list("abc")
    assert build_dataset(frame, Y, feature_names=("d", "e", "f")).feature_names == list("def")


def test_class_indices_may_omit_a_class():
    dataset = Dataset.from_class_indices(torch.from_numpy(X), torch.from_numpy(Y), 4)
    assert_array_equal(dataset.class_totals, [*np.bincount(Y), 0])


@pytest.mark.parametrize("values", [[3], [0, 1], [-5, 2, 40], [0, 2**40], ["b", "a"]], ids=str)
@pytest.mark.parametrize("row_count", [50, 300_000])
def test_labels_are_encoded_and_counted_as_numpy_does(values, row_count):
    rng = np.random.default_rng(0)
    y, weights = rng.choice(values, row_count), rng.random(row_count)
    expected_classes, expected_indices = np.unique(y, return_inverse=True)
    classes, class_indices = encode_labels(y)
    assert_array_equal(classes, expected_classes, strict=True)
    assert_array_equal(class_indices, expected_indices)
    assert_array_equal(sum_class_weights(class_indices), np.bincount(expected_indices))
    assert_allclose(
        sum_class_weights(class_indices, weights), np.bincount(expected_indices, weights)
    )
