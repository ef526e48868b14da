"""Compares a tiny hybrid model of transformers after `apply` with its twin on eager attention and plain torch."""

import copy
import importlib
import inspect
import re
from typing import NamedTuple

import torch
import transformers

import torch_bridge
from tests.support import tiny_models
from tests.support.tiny_configs import tiny_config

LENGTH = 80
DOCUMENTS = [5, 1, 74]
PADDING = 11
RECURRENT = re.compile("def causal_conv1d_fn|class .*(LightningAttention|Rglru|RwkvSelfAttention|xLSTMLayer|Zaya)")

# With every expert chosen, rounding cannot send a token to another.
ALL_EXPERTS = {"num_experts_per_tok": 4, "num_experts_per_token": 4}


class Verdict(NamedTuple):
    served: list[str]
    unserved: list[str]
    cases: dict[str, str]

    faults = tiny_models.Verdict.faults


def eager_model(name, **changes):
    """Its gates are mild, so that a state which is lost or leaks shows."""
    config = tiny_config(name, changes)
    text = config.get_text_config()
    for key in (key for key in ALL_EXPERTS if getattr(text, key, None) == 2):
        setattr(text, key, ALL_EXPERTS[key])
    model = tiny_models.build(config, "eager")
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):
                parameter.uniform_(-4, 0)
    return model


def served_twin(model):
    """Returns a copy on jattn, and its layers."""
    twin = copy.deepcopy(model)
    return twin, torch_bridge.transformers.apply(twin)


def tokens_for(model):
    return torch.randint(5, 100, (2, LENGTH), generator=torch.Generator().manual_seed(1)).to(model.device)


def left_padding(model):
    return (torch.arange(LENGTH) >= torch.tensor([[0], [PADDING]])).long().to(model.device)


def positions_for(model):
    return torch.cat(list(map(torch.arange, DOCUMENTS)))[None].to(model.device)


def logits_of(model, tokens, **options):
    return tiny_models.first(model(input_ids=tokens, use_cache=False, **options)).float()


def plain(model):
    return logits_of(model, tokens_for(model))


def padded(model):
    live = left_padding(model)
    return logits_of(model, tokens_for(model), attention_mask=live)[live == 1]


def packed(model):
    return logits_of(model, tokens_for(model)[:1], position_ids=positions_for(model))


def apart(model):
    return torch.cat([logits_of(model, x) for x in tokens_for(model)[:1].split(DOCUMENTS, 1)], 1)


def generating(model, **options):
    options |= {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options |= {"prefix_allowed_tokens_fn": lambda _, ids: [7 + len(ids) % 90]}  # so that rounding changes no token
    return torch.stack(model.generate(tokens_for(model), attention_mask=left_padding(model), **options).logits).float()


def generating_statically(model):
    return generating(model, cache_implementation="static")


def searching(model, **options):
    """Beams are scored by their tokens alone, so that they change places, and in the same way for any rounding."""
    table = torch.randn(100, 100, generator=torch.Generator().manual_seed(3)).to(model.device)

    def by_last_token(tokens, scores):
        return torch.nn.functional.pad(table[tokens[:, -1]], (0, scores.shape[1] - 100), value=-torch.inf)

    options |= {"num_beams": 3, "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "disable_compile": True}
    options |= {"logits_processor": [by_last_token], "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens_for(model)[:, :20], **options).logits).float()


def searching_without_a_cache(model):
    return searching(model, use_cache=False)


def gradients(model, compute):
    """Returns the gradient of each parameter that has one."""
    model.zero_grad()
    with torch.enable_grad():
        logits = compute(model)
        logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits))
    return {name: x.grad.float().cpu() for name, x in model.named_parameters() if x.grad is not None}


def all_gradients(compute):
    return lambda model: torch.cat([x.flatten() for x in gradients(model, compute).values()])


# What a model on jattn computes, and what its eager twin does.
CASES = {
    "plain": (plain, plain),
    "padded": (padded, padded),
    "packed": (packed, apart),
    "gradients": (all_gradients(plain), all_gradients(plain)),
    "generating": (generating, generating),
    "static cache": (generating_statically, generating_statically),
}


def judge(name):
    """Returns what `apply` says of a model's recurrent layers, and each case's result. Others give None."""
    try:
        source = transformers.CONFIG_MAPPING[name].__module__.replace("configuration_", "modeling_")
        if not RECURRENT.search(inspect.getsource(importlib.import_module(source))):
            return None
        with torch.device("meta"):
            if sum(x.numel() for x in eager_model(name).parameters()) > tiny_models.MOST_PARAMETERS:
                return None
        eager = eager_model(name)
    except Exception:
        return None
    model, layers = served_twin(eager)
    served = sorted({kind for kinds in layers.served.values() for kind in kinds})
    results = {}
    for case in CASES if set(served) - {"softmax attention"} else ["packed"]:
        ours, theirs = CASES[case]
        if (want := tiny_models.attempt(theirs, eager)) is not None:
            results[case] = _compare(ours, model, want)
    return Verdict(served, sorted(set(layers.unserved.values())), results) if results else None


def _compare(compute, model, want):
    try:
        error = tiny_models.distance(tiny_models.run(compute, model), want)
    except Exception as fault:
        is_refusal = isinstance(fault, NotImplementedError) and "packed documents" in str(fault)
        return "refused" if is_refusal else f"{type(fault).__name__}: {fault}"[:200]
    return "right" if error < tiny_models.TOLERANCE else f"wrong by {error:.2g}"
