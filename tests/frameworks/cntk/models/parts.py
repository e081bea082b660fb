"""The table of models to record, and the pieces that they share."""

import cntk as C
import numpy as np
from cntk import layers as L
from cntk import sequence as S

BATCH, STEPS = 3, 7
MODELS = {}
random = np.random.RandomState(0)


def model(function):
    MODELS[function.__name__] = function
    return function


def steps(shape=5, name="x", **options):
    return S.input_variable(shape, name=name, **options)


def weight(*shape):
    return C.parameter(init=random.uniform(-0.5, 0.5, shape).astype("f"))


def both_ways(cell, x, **options):
    return C.splice(*[L.Recurrence(cell(), go_backwards=back, **options)(x) for back in (0, 1)])
