"""Whatever is done to a valid model, it gives a result or an `aa.Error`."""

import random

import pytest
from google.protobuf.message import Message

import onnx_aa as aa
from tests.load.models import X, affine, function, nested, with_functions
from tests.support import parse

MODELS = [
    affine(),
    nested("If", 2),
    nested("Loop", 2),
    with_functions(
        "a = local.f<k = 0.5>(x) y = local.f(a)",
        function("f <k: float = 2.0> (p) => (q)", "t = Elu<alpha: float = @k>(p) q = Mul(t, p)"),
    ),
    parse("""g (float[N, 2] x) => (y, z) <int64[1] zero = {0}, int64[1] rest = {2}> {
        s = Shape(x)  n = Gather(s, zero)  shape = Concat<axis = 0>(n, rest)  r = Reshape(x, shape)
        a, b = Split<axis = 1, num_outputs = 2>(r)  t = Transpose<perm = [1, 0]>(a)
        m = MatMul(t, b)  y = Cast<to = 7>(m)  z = ConstantOfShape<value = float[1] {1}>(shape)
    }"""),
    parse("""g (float[N, 2] x) => (y, all) <float[2] start = {0, 0}> {
        y, rows = Scan(start, x) <num_scan_inputs = 1, body = b (s, row) => (t, u) {
            t = Add(s, row)  u = Softmax(t)
        }>
        list = SequenceConstruct(rows, x)  all = ConcatFromSequence<axis = 0>(list)
    }"""),
]
LIMITS = aa.Limits(max_tensor_bytes=2**20, max_loop_trips=10)
NUMBERS = [0, 1, -1, 2, 3, 5, 7, 8, 9, 64, 2**31 - 1, 2**40, -(2**63)]


def fields(message):
    """Every field that is set, at any depth, with its message."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from fields(item)


def mutate_fields(model, rng):
    model = type(model).FromString(model.SerializeToString())
    for _ in range(rng.randint(1, 2)):
        places = list(fields(model))
        names = [value for m, f in places if isinstance(value := getattr(m, f.name), str)]
        message, field = rng.choice(places)
        try:
            change(message, field.name, ["", *names], rng)
        except ValueError:  # The field's type has no such number.
            continue
    return model.SerializeToString()


def change(message, name, names, rng):
    def other(old):
        return rng.choice(names if isinstance(old, str) else NUMBERS)

    value = getattr(message, name)
    if isinstance(value, Message | bytes) or rng.random() < 0.1:
        message.ClearField(name)
    elif isinstance(value, str | int | float):
        setattr(message, name, other(value))
    else:
        index, choice = rng.randrange(len(value)), rng.randrange(3)
        if choice == 0:
            value.append(value[index])
        elif choice == 1 or isinstance(value[index], Message):
            del value[index]
        else:
            value[index] = other(value[index])


def mutate_bytes(model, rng):
    data = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 2)):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("mutate", [mutate_fields, mutate_bytes])
@pytest.mark.parametrize("index", range(len(MODELS)))
def test_a_mutated_model_gives_a_result_or_our_error(library, request, index, mutate):
    library.run_model(MODELS[index], {"x": X})
    count = (250 if library.name == "numpy" else 40) * (
        8 if request.config.getoption("full") else 1
    )
    refused = 0
    for seed in range(count):
        try:
            model = mutate(MODELS[index], random.Random(seed))
            library.run_model(model, {"x": X}, limits=LIMITS)
        except aa.Error:
            refused += 1
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert 0 < refused < count
