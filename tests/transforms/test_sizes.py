"""A `Size` does what an int does, at every value that passes its guards."""

import operator
import random

import jax
import numpy as np
import pytest

from jattn._transforms.rewrite import rewrite
from pallas_kernels.core import integers, jax_private, sizes

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: a // b if b != 0 else a,
    lambda a, b: a % b if b else a,
    lambda a, b: -(-a // sizes.most(b, 1)),
    lambda a, b: (a * b) // b if b > 0 else a,
    sizes.least,
    sizes.most,
    min,
    lambda a, b: sizes.if_less(a, b, a + 1, 7),
    lambda a, b: a + (a == b),
    lambda a, b: a if 2 * a <= 3 * b else b,
]


def compute(seed, symbols):
    draw, values = random.Random(seed), list(symbols)
    for _ in range(8):
        operands = [draw.choice(values), draw.choice([*values, *values, 1, 3, 8, -5, 64])]
        values.append(draw.choice(OPERATIONS)(*draw.sample(operands, 2)))
    return tuple(values)


def evaluator(scope, result):
    return sizes.function_of(scope.symbols, scope.lines(result), sizes.text(result))


def test_random_arithmetic():
    served = 0
    for seed in range(1500):
        draw, scope = random.Random(-seed), sizes.Scope()
        example, *others = ([draw.choice([2, 3, 8, 64, draw.randint(2, 200)]) for _ in "abc"] for _ in range(20))
        traced = compute(seed, map(scope.symbol, example))
        evaluate = evaluator(scope, traced)
        assert evaluate(*example) == tuple(map(sizes.example, traced)) == compute(seed, example), seed
        for other in others:
            if (values := evaluate(*other)) is not None:
                served += 1
                assert values == compute(seed, other), seed
                assert all(x.low <= value <= x.high for x, value in zip(map(sizes.bounds, traced), values, strict=True))
    assert served > 10_000


def test_what_holds_for_all_sizes_leaves_no_guard():
    scope = sizes.Scope()
    batch, length = scope.symbol(2), scope.symbol(100)
    assert batch * length * 64 // (length * 8) == 8 * batch and (batch + 1) * length // (batch + 1) == length
    assert length != 1 and length > 0 and sizes.least(length, 132) <= 132 and 8 * length % 4 == 0
    assert evaluator(scope, sizes.if_less(length, 50, batch, length))(7, 3) == 7


def test_a_size_becomes_an_int_only_on_request():
    scope = sizes.Scope()
    length = scope.symbol(5)
    for convert in (int, range, float):
        with pytest.raises(TypeError):
            convert(length)
    assert f"{length} {(length, 2)}" == "5 (5, 2)" and sizes.fixed(length) == 5
    assert [evaluator(scope, ())(n) for n in (4, 5, 6)] == [None, (), None]


def test_a_kernel_divides_by_a_size_as_by_a_constant():
    draw, scope = random.Random(0), sizes.Scope()
    divisor = scope.symbol(5, least=1)
    with jax_private.keeping_64_bits():
        program = jax.make_jaxpr(lambda x: integers.divide(x, divisor))(np.zeros(1000, np.int32))
        evaluate = evaluator(scope, tuple(x.params["size"].size for x in program.eqns if x.primitive is sizes.size_p))
        for value in (1, 2, 3, 7, 64, 65, 2**30, 2**31 - 1, *(draw.randrange(1, 2**n) for n in range(1, 32))):
            edges = [0, 1, -1, value, value - 1, -value, 2**31 - 1, -(2**31), (2**31 - 1) // value * value - 1]
            dividends = np.array(edges + [draw.randrange(-(2**31), 2**31) for _ in range(991)], np.int32)
            given = iter(evaluate(value))

            def rule(step, _operands, given=given):
                return [np.int32(next(given))] if step.primitive is sizes.size_p else None

            np.testing.assert_array_equal(rewrite(program, [dividends], rule)[0], jax.lax.div(dividends, value))
