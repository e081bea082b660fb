"""Recurrences that run on a CPU: their cells, states and wiring."""

import cntk as C
from cntk import layers as L
from cntk import sequence as S

from .parts import both_ways, model, steps, weight


@model
def stabilised():
    with C.default_options(enable_self_stabilization=True):
        y = L.Recurrence(L.LSTM(3, cell_shape=4), name="projected")(steps())
        return both_ways(lambda: L.LSTM(2), y)


@model
def stabilised_lstm():
    return L.Recurrence(L.LSTM(3, enable_self_stabilization=True, name="encoder"))(steps())


@model
def variants():
    x = steps()
    cells = [
        L.LSTM(3, activation=C.relu, name="relu"),
        L.LSTM(3, activation=C.sigmoid, use_peepholes=True, name="peepholes"),
        L.GRU(4, activation=C.softplus, name="softplus"),
        L.RNNStep(2, name="sigmoid"),
    ]
    return [L.Recurrence(cell, go_backwards=cell.name == "softplus")(x) for cell in cells]


@model
def per_gate_cell():
    """An LSTM as C# programs build it: no Block, and a matrix for each gate."""
    x, h, c = steps(), C.placeholder(3), C.placeholder(3)
    dh, dc = S.past_value(h), S.past_value(c)
    i, f, o, g = (
        C.times(dh, weight(3, 3)) + (C.times(x, weight(5, 3)) + weight(3)) for _ in "ifog"
    )
    new_c = C.tanh(g) * C.sigmoid(i) + dc * C.sigmoid(f + 1)
    new_h = C.tanh(new_c) * C.sigmoid(o)
    return new_h.replace_placeholders({h: new_h.output, c: new_c.output})


@model
def fused_cells():
    """One matrix for x and h together. In both GRUs, z admits the candidate."""
    x = steps(3)

    def affine(*parts, gates=1):
        return C.times(C.splice(*parts), weight(5, 2 * gates)) + weight(2 * gates)

    def lstm(h, c):
        s = affine(x, h, gates=4)
        c = C.sigmoid(s[0:2]) * c + C.sigmoid(s[2:4]) * C.tanh(s[4:6])
        return C.sigmoid(s[6:8]) * C.tanh(c), c

    def gru(h):
        z, r = (C.sigmoid(affine(h, x)) for _ in "zr")
        return [(1 - z) * h + z * C.tanh(affine(x, r * h))]

    def short_gru(h):
        z, r = (C.sigmoid(affine(x, h)) for _ in "zr")
        return [h + z * (C.tanh(affine(h * r, x)) - h)]

    def loop(step, count):
        states = [C.placeholder(2) for _ in range(count)]
        new = step(*map(S.past_value, states))
        return new[0].replace_placeholders({old: new[i].output for i, old in enumerate(states)})

    return [loop(lstm, 2), loop(gru, 1), loop(short_gru, 1)]


@model
def rows():
    """A step holds a matrix, and a cell takes each of its rows by itself."""
    x = steps((2, 5))
    picked = S.gather(x, C.greater(x[0, 0] + S.is_last(x) * 9, 0))
    return [
        both_ways(lambda: L.RNNStep(3), picked),
        L.Fold(L.LSTM(3), initial_state=(weight(2, 3), 0.2))(x),
    ]


@model
def false_lstm():
    """A Block with an LSTM's name, parameters and shapes, but without its output tanh."""
    w, r, b = (C.parameter(s, name=n) for s, n in (((5, 12), "W"), ((3, 12), "H"), (12, "b")))

    @C.BlockFunction("LSTM", "encoder")
    def step(dh, dc, x):
        s = b + C.times(x, w) + C.times(dh, r)
        c = C.sigmoid(s[6:9]) * dc + C.sigmoid(s[0:3]) * C.tanh(s[3:6])
        return C.sigmoid(s[9:12]) * c, c

    return L.Recurrence(step)(steps())


@model
def other_loops():
    x = steps()
    return [
        L.Recurrence(L.GRU(3, enable_self_stabilization=True), go_backwards=True)(x),
        L.Recurrence(L.RNNStep(3, cell_shape=4, activation=C.tanh))(x),
        L.Recurrence(C.plus)(x),
        L.Fold(C.element_max, initial_state=-9)(x),
    ]


@model
def states():
    x, start = steps(), C.input_variable(3, name="start")
    h, c = L.Fold(L.LSTM(3, name="encoder"), return_full_state=True)(x).outputs
    other = steps(2, "other", sequence_axis=C.Axis("other"))
    return [
        L.RecurrenceFrom(L.LSTM(3, name="decoder"))(h, c, other),
        L.RecurrenceFrom(L.GRU(3, name="given"), go_backwards=True)(start, x),
        L.Recurrence(L.LSTM(3, name="learned"), initial_state=(weight(3), 0.1))(x),
        c,
    ]


@model
def cell_sequence():
    return L.Recurrence(L.LSTM(3, name="encoder"), return_full_state=True)(steps())


@model
def halves():
    x = steps()
    ahead, behind = (L.Recurrence(L.LSTM(3), go_backwards=back)(x) for back in (0, 1))
    return [C.splice(ahead, behind, name="both"), S.last(ahead) + S.first(behind), S.last(behind)]


@model
def shared_layers():
    layer = L.For(range(2), lambda: L.Recurrence(L.LSTM(3)))
    return C.cosine_distance(S.last(layer(steps())), S.last(layer(steps(name="second"))))


@model
def inside_blocks():
    x = steps(sequence_axis=C.Axis("own"))
    p = C.placeholder(x.shape, x.dynamic_axes)
    body = L.Dense(2, name="head")(both_ways(lambda: L.RNNStep(3, activation=C.tanh), C.tanh(p)))
    return C.as_block(body, [(p, x)], "Tagger", "tagger")


@model
def attention():
    encoded = both_ways(lambda: L.GRU(2), steps())
    attend, cell = L.AttentionModel(3), L.LSTM(4)
    other = steps(2, "other", sequence_axis=C.Axis("other"))

    @C.Function
    def decode(source, target):
        @C.Function
        def step(dh, dc, x):
            return cell(dh, dc, C.splice(x, attend(source, dh)))

        return L.Recurrence(step)(target)

    return decode(encoded, other)
