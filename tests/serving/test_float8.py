"""The conversions of fp8 for cards that have no instruction for them."""

import jax
import numpy as np

from pallas_kernels.device import float8
from tests.support.batches import FP8, FP32, bits

EVERY_BYTE = np.arange(256, dtype=np.uint8).view(np.int8)


def test_every_byte_decodes():
    got, want = np.asarray(jax.jit(float8.decoded)(EVERY_BYTE)), EVERY_BYTE.view(FP8).astype(FP32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


def test_values_at_and_around_every_tie_round_to_the_nearest_or_even():
    values = np.sort(EVERY_BYTE[:127].view(FP8).astype(FP32))
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [1e-30, 1e-42]]).astype(FP32)
    points = np.concatenate([points, np.nextafter(points, FP32(0)), np.nextafter(points, FP32(448))])
    points = np.concatenate([points, -points, [np.nan]]).astype(FP32)
    np.testing.assert_array_equal(bits(jax.jit(float8.encoded)(points)), bits(points.astype(FP8)))


def test_values_beyond_the_range_become_the_largest():
    got = np.asarray(float8.encoded(np.array([465, np.inf, -1e30], FP32))).view(FP8).astype(FP32)
    np.testing.assert_array_equal(got, [448, 448, -448])
