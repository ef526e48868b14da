"""flash_attn's functions for training, and its backend's, against the oracle."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from tests.support import torch_oracle as reference
from tests.support.sweeps import Draw, on_xla, rows_of, seeds
from tests.support.tensors import BF16, FP32, assert_close, assert_equal, ints, normal
from tests.support.torch_oracle import F64, exact
from torch_bridge import configure
from torch_bridge.compat import flash_attn

FP16, FP8 = torch.float16, torch.float8_e4m3fn


class Call:
    """Three sequences and their options. Packed ones have two rows at the end that none owns."""

    def __init__(self, draw, packed, *, alike=False, dims=(32, 59, 64, 128), dtype=None):
        self.draw, self.packed, self.dtype = draw, packed, dtype or draw("dtype", FP16, BF16)
        self.dim, self.heads = draw("dim", *dims), (3, 3) if alike else draw("heads", (4, 4), (6, 2), (3, 1))
        self.longest = draw("lengths", (33, 70), (130, 47), (1, 300), (97, 97))
        self.longest = [max(self.longest)] * 2 if alike else self.longest
        self.lengths = [draw.lengths(3, most) if packed else [most] * 3 for most in self.longest]
        self.lengths = self.lengths[:1] * 2 if alike else self.lengths
        self.offsets = list(map(draw.offsets, self.lengths))
        self.q, self.k, self.v, self.d_out = (self.tokens(side) for side in (0, 1, 1, 0))
        sides = [draw.random.randrange(self.longest[1]) for _ in "lr"]
        self.window = draw("window", (-1, -1), tuple(sides), (sides[0], -1), (-1, sides[1]))
        self.causal, self.softcap = draw("causal", False, True), draw("softcap", 0.0, 0.0, 3.0)
        self.scale, self.rate = draw("scale", None, 0.3), draw("dropout", 0.0, 0.0, 0.3)
        shape = draw("alibi", None, self.heads[:1], (3, self.heads[0]))
        self.slopes, self.kept = shape and draw.uniform(*shape, high=0.3), None
        self.key_ranges = [(0, length) for length in self.lengths[1]]

    def tokens(self, side):
        rows = (sum(self.lengths[side]) + 2,) if self.packed else (3, self.longest[side])
        x = self.draw.normal(*rows, self.heads[side], self.dim, dtype=self.dtype)
        return x.index_fill(0, torch.arange(len(x) - 2, len(x), device=x.device), torch.nan) if self.packed else x

    def apart(self, x, side=0):
        return x[: sum(self.lengths[side])].split(self.lengths[side]) if self.packed else x.unbind()

    def by_token(self, lse):
        assert lse.is_contiguous() and lse.shape == (*self.q.shape[:-3], self.heads[0], self.q.shape[-3])
        return self.apart(lse.transpose(-1, -2))

    def expected(self, dtype, d_lse=None):
        """Each sequence's output, LSE and logits, and the gradients."""
        leaves, results, loss = [exact(x).to(dtype).requires_grad_() for x in (self.q, self.k, self.v)], [], 0
        options = {"scale": self.scale, "causal": self.causal, "window": self.window, "softcap": self.softcap}
        for b, (q, k, v) in enumerate(zip(*map(self.apart, leaves, (0, 1, 1)), strict=True)):
            k, v = (x[slice(*self.key_ranges[b])] for x in (k, v))
            slopes = None if self.slopes is None else self.slopes.expand(3, -1)[b]
            kept = None if self.kept is None else self.kept[b, :, : len(q), : len(k)] / (1 - self.rate)
            results.append(reference.attend(q, k, v, slopes=slopes, kept=kept, **options))
            out, lse, _ = results[-1]
            loss += (out * self.apart(exact(self.d_out).to(dtype))[b]).sum()
            loss += 0 if d_lse is None else (lse.nan_to_num(neginf=0) * exact(self.by_token(d_lse)[b])).sum()
        return results, torch.autograd.grad(loss, leaves)

    def check(self, out, lse, weights, gradients=None, d_lse=None, dtype=None):
        if self.rate:
            assert weights.shape == (3, self.heads[0], *(size + -size % 128 for size in self.longest))
            self.kept = (weights.cpu() >= 0).to(F64)
        else:
            assert weights.numel() == 0
        (want, want_gradients), (naive, naive_gradients) = (self.expected(x, d_lse) for x in (F64, dtype or self.dtype))
        reference.check(*map(torch.cat, (self.apart(out), [x[0] for x in want], [x[0] for x in naive])))
        assert not self.packed or not out[-2:].any()
        for b, (got, (_, want_lse, logits)) in enumerate(zip(self.by_token(lse), want, strict=True)):
            assert not got.isneginf().any()
            reference.check_lse(got.nan_to_num(torch.nan, -torch.inf), want_lse, dtype and naive[b][1])
            if self.rate and logits.numel():
                padded = torch.full(weights.shape[1:], -torch.inf, dtype=F64)
                padded[:, : logits.shape[1], : logits.shape[2]] = logits.detach()
                sizes = (padded - padded.amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
                slack = torch.finfo(weights.dtype).eps if dtype is None else 0.1
                torch.testing.assert_close(exact(weights[b]).abs(), sizes, rtol=slack, atol=1e-6)
                kept = self.kept[b][padded > -torch.inf]
                assert not len(kept) or abs(kept.mean() - 0.7) < 2.5 / len(kept) ** 0.5
        for name, *three in zip("qkv", gradients or (), want_gradients, naive_gradients, strict=False):
            reference.check_gradient(*three, f"d{name}")

    def backend_arguments(self, *middle):
        scale = self.dim**-0.5 if self.scale is None else self.scale
        between = (self.slopes, *self.longest) if self.packed else (self.slopes,)
        return *between, self.rate, scale, *middle[: self.packed], self.causal, *self.window, self.softcap


@pytest.mark.parametrize("seed", seeds(7, 7, 42))
def test_the_public_functions(place, seed):
    draw = Draw(seed, place.device)
    form = draw("form", "", "kvpacked_", "qkvpacked_", "varlen_", "varlen_kvpacked_", "varlen_qkvpacked_", "paged")
    fused, paged = 3 if "qkv" in form else 2 if "kv" in form else 0, form == "paged"
    call = Call(
        draw, "varlen" in form or paged, alike=fused == 3, dims=(32, 59, 64, 128) if seed < 14 else (40, 111, 256)
    )
    leaves = [call.q, call.k, call.v]
    if fused:
        leaves[-fused:] = [torch.stack(leaves[-fused:], -3)]
    window = torch.tensor(call.window) if seed % 2 else call.window
    options = {"causal": call.causal, "window_size": window, "softcap": call.softcap, "alibi_slopes": call.slopes}
    options |= {"deterministic": draw("deterministic", False, True), "return_attn_probs": True}
    if paged:
        (leaves[1], table), (leaves[2], _) = (draw.pages(call.apart(x, 1), 16) for x in leaves[1:])
        options["block_table"] = table
    lengths = (*call.offsets, *call.longest)[:: 2 if fused == 3 else 1] if call.packed else ()
    function = getattr(flash_attn, f"flash_attn_{'varlen_' if paged else form}func")
    with on_xla(place, paged and call.dim % 8), place.allowing_dlpack(call.rate or paged):
        out, lse, weights = function(*(x.requires_grad_() for x in leaves), *lengths, call.rate, call.scale, **options)
    d_lse = torch.randn_like(lse) if draw("through the LSE", False, False, True) else None
    with on_xla(place, paged):
        count = 1 if d_lse is None else 2
        gradients = list(torch.autograd.grad((out, lse)[:count], leaves, (call.d_out, d_lse)[:count]))
    if fused:
        gradients[-1:] = gradients[-1].unbind(-3)
    for i in (1, 2) if paged else ():
        rows = torch.cat([rows_of(own, 16)[:length] for own, length in zip(table, call.lengths[1], strict=True)])
        assert not gradients[i].flatten(0, 1).index_fill(0, rows.to(place.device), 0).any()
        gradients[i] = torch.cat([gradients[i].flatten(0, 1)[rows], torch.zeros_like(call.k[:2])])
    call.check(out, lse, weights, gradients, d_lse)


@pytest.mark.parametrize("seed", seeds(1, 3, 18))
def test_the_backend_functions(place, seed):
    draw = Draw(seed, place.device)
    call, kind = Call(draw, draw("packed", False, True)), draw("buffers", None, "plain", "strided")

    def buffer(x):
        halves = torch.full((*x.shape[:-2], 2, *x.shape[-2:]), torch.nan, dtype=x.dtype, device=x.device)
        return {None: None, "plain": halves[..., 0, :, :].contiguous(), "strided": halves[..., 1, :, :]}[kind]

    qkv, buffers = (call.q, call.k, call.v), [buffer(x) for x in (call.q, call.q, call.k, call.v)]
    generator, zeroes = draw("gen", None, torch.Generator(place.device)), draw("zero_tensors", False, True)
    forward, backward = (getattr(flash_attn, "varlen_" * call.packed + name) for name in ("fwd", "bwd"))
    offsets, options = call.offsets[: 2 * call.packed], call.backend_arguments(zeroes)
    with place.allowing_dlpack(call.rate):
        more = (*offsets, None, None, None) if call.packed else ()
        out, lse, weights, state = forward(*qkv, buffers[0], *more, *options, call.rate > 0, generator)
    assert (state.dtype, state.shape) == (torch.int64, (2,))
    assert not call.packed or (lse[:, -2:] == (-torch.inf if zeroes else torch.inf)).all()
    last = draw("deterministic", False, True), None, state
    *gradients, delta = backward(call.d_out, *qkv, out, lse, *buffers[1:], *offsets, *options, *last)
    assert kind is None or all(got is given for got, given in zip((out, *gradients), buffers, strict=True))
    call.check(out, lse, weights, gradients)
    want = torch.cat(call.apart((exact(out) * exact(call.d_out)).sum(-1)))
    torch.testing.assert_close(exact(torch.cat(call.by_token(delta))), want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", seeds(1, 2, 8))
def test_used_lengths_left_padding_and_splits(place, seed):
    call = Call(draw := Draw(seed, place.device), True, dims=(32, 128))
    ends = [draw.random.randint(length // 2, length) for length in call.lengths[1]]
    call.key_ranges = [(draw.random.randint(0, end), end) for end in ends]
    k, v, table = call.k.clone(), call.v.clone(), None
    for x, (first, end) in itertools.chain(*(zip(call.apart(x, 1), call.key_ranges, strict=True) for x in (k, v))):
        x[:first], x[end:] = torch.nan, torch.nan
    if size := draw("block size", None, 32):
        (k, table), (v, _) = (draw.pages(call.apart(x, 1), size) for x in (k, v))
    starts, ends = (ints(x, place.device) for x in zip(*call.key_ranges, strict=True))
    last = call.rate > 0, None, draw("num_splits", 0, 1, 3)
    with place.allowing_dlpack(call.rate), draw.sometimes_padded():
        options = call.backend_arguments(False)
        call.check(*flash_attn.varlen_fwd(call.q, k, v, None, *call.offsets, ends, starts, table, *options, *last)[:3])


@pytest.mark.parametrize("seed", seeds(3, 3, 12))
def test_fp8_with_descales(place, seed):
    draw = Draw(seed, place.device)
    form = draw("form", "dense", "packed", "paged")
    call, narrow = Call(draw, form != "dense", dims=(64, 128), dtype=FP32), draw("fp8 results", True, False)

    def spread(descale, side):
        if not call.packed:
            return descale[:, None, :, None]
        return torch.cat([descale.repeat_interleave(ints(call.lengths[side], place.device), 0), descale[:2]])[..., None]

    def stored(name, side):
        descale = draw.uniform(3, call.heads[side], low=0.01, high=0.03)
        x = (getattr(call, name) / spread(descale, side)).clamp(-448, 448).to(FP8)
        setattr(call, name, x.float() * spread(descale, side))
        return x, descale

    def widened(x, descale, side):
        """A descale must be the finest that fits, and the error is then that of the best rounding."""
        peaks = torch.stack([own.float().abs().amax((0, 2)) for own in call.apart(x, side) if len(own)])
        assert ((peaks == 448) | (peaks == 0)).all() and (descale > 0).all()
        return x.float() * spread(descale, side)

    (q, k, v, d_out), descales = zip(*map(stored, ("q", "k", "v", "d_out"), (0, 1, 1, 0)), strict=True)
    sides, offsets, options = (0, 0, 1, 1), call.offsets[: 2 * call.packed], call.backend_arguments(False)
    forward, backward = (getattr(flash_attn, "varlen_" * call.packed + name) for name in ("fwd", "bwd"))
    keys, table = (k, v), None
    if form == "paged":
        keys, (table, _) = zip(*(draw.pages(call.apart(x, 1), 16) for x in keys), strict=True)

    def run(dtype):
        buffers = [torch.empty(x.shape, dtype=dtype, device=place.device) for x in (q, q, k, v)]
        found = [torch.full((3, call.heads[side]), torch.nan, device=place.device) for side in sides]
        more, generator = (*offsets, None, None, table) if call.packed else (), torch.Generator().manual_seed(1)
        with place.allowing_dlpack(call.rate), draw.sometimes_padded():
            made = forward(q, *keys, buffers[0], *more, *options, call.rate > 0, generator, *descales[:3], found[0])
        return made, buffers, found

    def pull_back(buffers, found):
        given = False, None, state, *descales[:3], None, descales[3], *found[1:]
        with draw.sometimes_padded():
            return backward(d_out, q, k, v, out, lse, *buffers[1:], *offsets, *options, *given)[:3]

    (out, lse, weights, state), buffers, found = run(FP32)
    gradients = pull_back(buffers, found)
    assert all((x == 1).all() for x in found)
    call.check(out.to(BF16), lse, weights, [x.to(BF16) for x in gradients], dtype=BF16)
    if narrow:
        _, buffers, found = run(FP8)
        pull_back(buffers, found)
        for got, descale, side, want in zip(buffers, found, sides, (out, *gradients), strict=True):
            got, step = widened(got, descale, side), spread(descale, side) * 2**-9
            assert ((got - want).abs() <= want.abs() * (2**-4 + 2**-7) + step).all()


def test_an_fp8_output_enters_the_backward_pass_with_its_descale(place):
    q, k, v, d_out = normal(4, 2, 20, 2, 32, device=place.device)
    out, descale = torch.empty_like(q, dtype=FP8), torch.empty(2, 2, device=place.device)
    options = None, 0.0, 0.2, True, -1, -1, 0.0, False, None
    lse = flash_attn.fwd(q, k, v, out, *options, None, None, None, descale)[1]
    got = flash_attn.bwd(d_out, q, k, v, out, lse, None, None, None, *options, None, None, None, None, descale)
    wide = out.float() * descale[:, None, :, None]
    assert_close(got, flash_attn.bwd(d_out, q, k, v, wide, lse, None, None, None, *options, None))


def test_the_backward_pass_of_a_part_uses_the_output_and_lse_of_the_whole(place):
    """As ring attention calls it."""
    call = Call(Draw(0, place.device), False, dims=(32,))
    call.window, call.causal, call.softcap, call.slopes, call.rate = (-1, -1), False, 0.0, None, 0.0
    options, half = call.backend_arguments(), call.longest[1] // 2
    out, lse, weights, _ = flash_attn.fwd(call.q, call.k, call.v, None, *options, False, None)
    first, second = (
        flash_attn.bwd(call.d_out, call.q, k, v, out, lse, None, None, None, *options, False, None, None)
        for k, v in zip(*(x.tensor_split([half], 1) for x in (call.k, call.v)), strict=True)
    )
    call.check(out, lse, weights, [first[0] + second[0], *(torch.cat([first[i], second[i]], 1) for i in (1, 2))])


def test_an_output_buffer_may_be_an_input(place):
    q, k, v = (normal(1, 300, 2, 32, device=place.device) for _ in "qkv")
    options = None, 0.0, 0.2, False, -1, -1, 0.0, False, None
    want = flash_attn.fwd(q, k, v, None, *options)[0]
    assert flash_attn.fwd(q, k, v, v, *options)[0] is v
    assert_equal(v, want)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_compiling_and_padding_change_nothing(place, deterministic_algorithms, packed):
    call = Call(Draw(0, place.device), packed, dims=(32,))
    function = flash_attn.flash_attn_varlen_func if packed else flash_attn.flash_attn_func
    leaves, lengths = [x.requires_grad_() for x in (call.q, call.k, call.v)], (*call.offsets, *call.longest) * packed

    def run(function):
        out, lse, _ = function(*leaves, *lengths, window_size=(9, 5), deterministic=True, return_attn_probs=True)
        return out, lse, *torch.autograd.grad(out, leaves, call.d_out)

    want = run(function)
    torch.compiler.reset()
    backend = "aot_eager" if place.device == "cpu" else "inductor"
    assert_equal(run(torch.compile(function, fullgraph=True, backend=backend)), want)
    deterministic_algorithms(True)
    with configure(bucketing=True):
        assert_close(run(function), want)
        options = *call.offsets[: 2 * packed], *(None, *call.longest)[: 3 if packed else 1], 0.0, 32**-0.5
        options += (False,) * packed + (False, 9, 5, 0.0, True, None, None)
        backward = flash_attn.varlen_bwd if packed else flash_attn.bwd
        assert_close(backward(call.d_out, *leaves, *want[:2], None, None, None, *options)[:3], want[2:])
