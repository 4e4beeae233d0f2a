"""Time scikit-learn, XGBoost and LightGBM pipelines beside ONNX Runtime, on one thread.

    python benchmarks/classical.py [NAME ...] [--over RATIO]

The models are as skl2onnx and onnxmltools write them by default, with a classifier's ZipMap. A
figure in the Markdown table is planish's best time over ONNX Runtime's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import skl2onnx
import xgboost
from onnx_operators import session
from onnxmltools.convert.common.data_types import FloatTensorType
from operator_table import Race, main
from skl2onnx.common.data_types import StringTensorType
from sklearn import ensemble, linear_model, preprocessing
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import planish

RNG = np.random.default_rng(0)
ROWS = 2000
NUMBERS = RNG.standard_normal((ROWS + 1000, 20), np.float32)
KINDS = RNG.choice([f"kind {i}" for i in range(20)], (ROWS + 1000, 8)).astype(object)
TEXTS = np.array([" ".join(f"word{i}" for i in RNG.zipf(1.3, 20) % 2000) for _ in NUMBERS], object)
CLASSES = np.digitize(NUMBERS[:, 0] * NUMBERS[:, 1] + NUMBERS[:, 2], [-0.5, 0.5])


class Case(NamedTuple):
    label: str
    convert: Callable
    rows: np.ndarray


def converted(estimator, x, options):
    estimator.fit(x, CLASSES[:ROWS])
    library = type(estimator).__module__.partition(".")[0]
    if library != "sklearn":
        types = [("X", FloatTensorType([None, x.shape[1]]))]
        return getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=types)
    if x.dtype != object:
        return skl2onnx.to_onnx(estimator, x[:1], options=options or None)
    types = [("X", StringTensorType([None, *x.shape[1:]]))]
    options = {TfidfVectorizer: {"locale": "C"}}
    return skl2onnx.to_onnx(estimator, initial_types=types, options=options)


def case(size, *steps, x=NUMBERS, **options):
    label = " + ".join(type(step).__name__ for step in steps)
    label += "".join(f", {name}={value}" for name, value in options.items())
    estimator = make_pipeline(*steps) if len(steps) > 1 else steps[0]
    rows = x[ROWS : ROWS + (1 if size == 1 else 1000)]
    return Case(label, partial(converted, estimator, x[:ROWS], options), rows)


def linear(size):
    logistic = linear_model.LogisticRegression
    yield case(size, logistic())
    yield case(size, logistic(), zipmap=False)
    yield case(size, linear_model.Ridge())
    yield case(size, SimpleImputer(), preprocessing.StandardScaler(), PCA(10), logistic())
    yield case(size, preprocessing.OneHotEncoder(), logistic(), x=KINDS)
    yield case(size, TfidfVectorizer(), logistic(), x=TEXTS)


def trees(size):
    yield case(size, DecisionTreeClassifier(random_state=0))
    yield case(size, ensemble.RandomForestClassifier(random_state=0))
    yield case(size, ensemble.GradientBoostingRegressor(random_state=0))
    yield case(size, xgboost.XGBClassifier(n_jobs=1))
    yield case(size, xgboost.XGBRegressor(n_jobs=1))
    yield case(size, lightgbm.LGBMClassifier(n_jobs=1, verbose=-1))
    yield case(size, lightgbm.LGBMRegressor(n_jobs=1, verbose=-1))


def others(size):
    yield case(size, MLPClassifier(tol=1e-2, random_state=0))
    yield case(size, SVC())
    yield case(size, KNeighborsClassifier())
    yield case(size, GaussianNB())
    yield case(size, KMeans(random_state=0))


def run(opened, inputs):
    return opened.run(None, {"X": inputs[0]})


def races(*cases):
    model = cases[0].convert()
    engines = [partial(run, session(each, model)) for each in (planish, onnxruntime)]
    return [Race(*engines, [each.rows]) for each in cases]


if __name__ == "__main__":
    main(__doc__, ["batch 1", "batch 1,000"], [linear, trees, others], races)
