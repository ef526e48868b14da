"""Builds any model type of transformers tiny, and compares `attn_implementation="jattn"` with eager attention on it."""

import contextlib
import copy
import inspect
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import torch_bridge
from tests.support.tiny_configs import tiny_config
from torch_bridge._ops.functions import FUNCTIONS

torch_bridge.transformers.register()

LENGTH = 12
MOST_PARAMETERS = 30e6
TOLERANCE = 1e-4
HEADS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "AutoModelForSeq2SeqLM",
    "MASKED_LM": "AutoModelForMaskedLM",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "IMAGE_TEXT_TO_TEXT": "AutoModelForImageTextToText",
}


class Verdict(NamedTuple):
    """`cases` has "right", "refused" or what went wrong, for each case that eager attention can run."""

    path: str
    cases: dict[str, str]

    @property
    def faults(self):
        return {case: result for case, result in self.cases.items() if result not in ("right", "refused")}


def model_types():
    names = set(modeling_auto.MODEL_MAPPING_NAMES)
    return sorted(names.union(*(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS)))


def judge(name, **changes):
    """Returns None if the model cannot be built tiny, or if eager attention runs no case on it."""
    try:
        config = tiny_config(name, changes)
        with torch.device("meta"):
            if sum(x.numel() for x in build(config, "eager").parameters()) > MOST_PARAMETERS:
                return None
        eager = build(config, "eager")
        cases = cases_for(eager)
    except Exception:
        return None
    results, calls = {}, []
    for case, (compute, references) in cases.items():
        if wanted := [x for x in (attempt(reference, eager) for reference in (compute, *references)) if x is not None]:
            results[case] = compare(config, eager, case, compute, wanted, calls if case in ("plain", "padded") else [])
    if not results:
        return None
    if set(results.values()) == {"refused"}:
        return Verdict("refused", results)
    return Verdict("its own" if not calls else "mask" if any(calls) else "lengths", results)


def compare(config, eager, case, compute, wanted, calls):
    try:
        with noting(calls):
            got = run(compute, like(eager, config, "jattn"))
        error = min(distance(got, x) for x in wanted)
    except Exception as fault:
        is_refusal = isinstance(fault, ValueError | NotImplementedError) and "jattn" in str(fault)
        return "refused" if is_refusal else f"{type(fault).__name__}: {fault}"[:200]
    is_right = error < TOLERANCE
    if not is_right and eager._supports_sdpa:
        second = run(compute, like(eager, config, "sdpa"))
        is_rounding = error < min(3 * distance(second, wanted[0]), 10 * TOLERANCE)  # a few models are that deep
        # A padding token sees no key. Eager attention then averages all values, and a convolution may carry that on.
        is_padded = case not in ("plain", "packed")
        references_differ = distance(wanted[0], wanted[-1]) > TOLERANCE
        is_right = is_rounding or ((is_padded or references_differ) and distance(got, second) < TOLERANCE)
    return "right" if is_right else f"wrong by {error:.2g}"


def distance(got, want):
    return float((got - want).norm() / want.norm())


def like(model, config, implementation):
    twin = build(config, implementation)
    twin.load_state_dict(model.state_dict())
    return twin


def run(compute, model):
    torch.manual_seed(0)  # some models draw noise or masks even in evaluation
    with torch.no_grad():
        return compute(model)


def attempt(compute, model):
    """Returns None where a result is no reference."""
    with contextlib.suppress(Exception):
        result = run(compute, model)
        return result if result.isfinite().all() and result.any() else None


@contextlib.contextmanager
def noting(calls):
    """Notes of each call of attention whether it has an array with an entry for each pair."""

    def noted(function):
        def call(*arguments, **options):
            arrays = [x for x in map(options.get, ("mask", "bias")) if isinstance(x, torch.Tensor)]
            calls.append(any(x.shape[-2] > 1 for x in arrays))
            return function(*arguments, **options)

        return call

    with mock.patch.dict(FUNCTIONS, {name: noted(FUNCTIONS[name]) for name in ("attention", "varlen_attention")}):
        yield


def build(config, implementation):
    name = config.model_type
    autos = (auto for head, auto in HEADS.items() if name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES"))
    auto = getattr(transformers, next(autos, "AutoModel"))
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return auto.from_config(copy.deepcopy(config), **options).float().eval()


def cases_for(model):
    """Returns for each case what to compute, and other ways to a right result."""
    torch.manual_seed(1)
    config, parameters = model.config, inspect.signature(model.forward).parameters
    tokens, later = torch.randint(5, 100, (2, LENGTH)), torch.randint(5, 100, (2, 7))
    given = {"decoder_input_ids": later} if config.is_encoder_decoder and "decoder_input_ids" in parameters else {}
    if model.main_input_name != "input_ids":
        given |= {model.main_input_name: signal(model.main_input_name, config)}
        return {"plain": (lambda model: first(model(**given)), [])}
    if "pixel_values" in parameters and hasattr(model, "get_text_features") and not model.can_generate():
        given["pixel_values"] = signal("pixel_values", config.vision_config)
    is_decoder = model.can_generate() and not config.is_encoder_decoder
    live = (torch.arange(LENGTH) >= torch.tensor([[0], [4]])).long()
    live = live if is_decoder else live.flip(1)
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None]

    def padded(model):
        out = first(model(input_ids=tokens, attention_mask=live, **given))
        return out[live == 1] if out.shape[:2] == live.shape else out

    def unpadded(model, tokens=tokens, **options):
        """Given no mask at all, the eager attention of Moshi in 5.17 sees the future."""
        return first(model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **given, **options))

    def packed(model):
        return first(model(input_ids=tokens[:1], position_ids=positions, use_cache=False))

    def apart(model):
        parts = zip(tokens[:1].split([5, 7], 1), positions.split([5, 7], 1), strict=True)
        return torch.cat([unpadded(model, x, position_ids=at, use_cache=False) for x, at in parts], 1)

    def generating(**cache):
        options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0, "disable_compile": True}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        options |= {"prefix_allowed_tokens_fn": lambda _, ids: [7 + len(ids)]}  # so that rounding changes no token
        return lambda model: torch.stack(model.generate(tokens, attention_mask=live, **options, **cache).logits)

    cases = {"plain": (lambda model: first(model(input_ids=tokens, **given)), [unpadded]), "padded": (padded, [])}
    if "position_ids" in parameters and not given:
        cases["packed"] = packed, [apart]
    if model.can_generate():
        cases |= {"generating": (generating(), []), "static cache": (generating(cache_implementation="static"), [])}
    return cases


def signal(name, config):
    """Returns an image, a video or a sound."""
    if name == "input_values":
        return torch.randn(2, 4000)
    if name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 32)
        bins = getattr(config, "num_mel_bins", 80)
        return torch.randn(2, bins, frames) if hasattr(config, "max_source_positions") else torch.randn(2, frames, bins)
    config = getattr(config, "vision_config", config)
    size = getattr(config, "image_size", 64)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (size, size) if isinstance(size, int) else size
    if sides[0] * sides[1] > 2**18:
        raise ValueError("the image is not tiny")
    return torch.randn(1, *frames, getattr(config, "num_channels", 3), *sides)


def first(output):
    return output.logits if getattr(output, "logits", None) is not None else output[0]
