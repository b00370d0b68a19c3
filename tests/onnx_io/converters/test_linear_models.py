import numpy as np
import pytest

import gearline
from tests.onnx_io.converters.classical import TRANSFORMS, floats, ml_node, numbers
from tests.support import check, run

X = numbers(37, 4)
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize(("scores", "labels"), [(1, [7, 9]), (2, [7, 9]), (3, [4, 2, 8])])
def test_linear_classifier(transform, scores, labels):
    weights = {"coefficients": floats(4 * scores), "intercepts": floats(scores)}
    check(*ml_node("LinearClassifier", X, classlabels_ints=labels, post_transform=transform, **weights))


@pytest.mark.parametrize("x", [X, X[0]])
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(x, targets):
    check(*ml_node("LinearRegressor", x, targets=targets, coefficients=floats(4 * targets), intercepts=floats(targets)))


@pytest.mark.parametrize(
    "settings",
    [
        *({"kernel_type": kernel} for kernel in KERNELS),
        {"one_class": 1},
        {"post_transform": "PROBIT"},
        {"n_supports": 0},
    ],
)
def test_svm_regressor(settings):
    model = {
        "n_supports": 4,
        "support_vectors": floats(16),
        "coefficients": floats(4, 2),
        "kernel_params": [0.3, 1.0, 3.0],
    }
    check(*ml_node("SVMRegressor", X, rho=[0.2], **model | settings), atol=1e-5)


def svc(counts, x=X, probabilities=False, **changes):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "vectors_per_class": counts, "support_vectors": floats(4 * vectors), "rho": floats(pairs, 3),
        "coefficients": floats((classes - 1) * vectors, 2), "kernel_type": "RBF", "kernel_params": [0.3, 1.0, 2.0],
        "classlabels_ints": list(range(10, 10 + classes)),
    }  # fmt: skip
    if probabilities:
        attributes |= {"prob_a": floats(pairs, 4), "prob_b": floats(pairs, 5)}
    return ml_node("SVMClassifier", x, **attributes | changes)


@pytest.mark.parametrize("counts", [[3, 2], [2, 3, 1, 4]])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernel_type": "POLY"},
        {"probabilities": True},
        {"post_transform": "LOGISTIC"},
        {"post_transform": "SOFTMAX"},
    ],
)
def test_svm_classifier(counts, settings):
    check(*svc(counts, **settings), atol=1e-5)


def test_probabilities_of_one_fixed_row():
    check(*svc([2, 3, 1], X[0], probabilities=True))


@pytest.mark.parametrize("classes", [2, 3])
def test_svm_without_support_vectors(classes):
    model = {"coefficients": floats(4 * classes), "rho": [0.1], "kernel_params": [0.0, 0.0, 0.0]}
    check(*ml_node("SVMClassifier", X, classlabels_ints=list(range(5, 5 + classes)), **model))


def test_near_points_far_from_the_origin_keep_their_distance():
    vectors = (numbers(5, 4, seed=1) + 1e4).ravel().tolist()
    check(*svc([3, 2], X + np.float32(1e4), support_vectors=vectors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rho": [1.0]}, "rho must have 3"),
        ({"coefficients": [1.0]}, "coefficients must have 12"),
        ({"vectors_per_class": [7, -1, 0]}, "vectors_per_class"),
        ({"support_vectors": floats(18)}, "numbers of features"),
        ({"prob_a": floats(3)}, "prob_b must have 3"),
        ({"kernel_type": "CUBIC"}, "kernel_type must be one of"),
        ({"post_transform": "TANH"}, "post_transform must be one of"),
    ],
)
def test_bad_attributes_are_refused(changes, message):
    with pytest.raises(gearline.InvalidModel, match=message):
        run(*svc([2, 3, 1], **changes))
