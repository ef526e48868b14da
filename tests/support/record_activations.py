"""Records SmolLM2's q, k and v on real text, for test_real_activations.py: see `make activations.npz`."""

import sys
from pydoc_data.topics import topics  # Python's language reference, which comes with every interpreter

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 0, 14, 29
TEXTS = {"specialnames": 1621, "execmodel": 777, "import": 410, "exceptions": 129, "lambda": 64, "pass": 3}


def main(path):
    recorded = {}

    def record(module, q, k, v, *args, **options):
        if module.layer_idx in LAYERS:
            for name, x in zip("qkv", (q, k, v), strict=True):
                recorded.setdefault(f"{name}{module.layer_idx}", []).append(x[0].transpose(0, 1))
        return AttentionInterface()["sdpa"](module, q, k, v, *args, **options)

    AttentionInterface.register("recording", record)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="recording", dtype=torch.float32)
    texts = [tokenizer(topics[topic][:20000], return_tensors="pt").input_ids[:, :n] for topic, n in TEXTS.items()]
    with torch.no_grad():
        for tokens in texts:
            model.model(tokens)
    bits = {name: torch.cat(parts).bfloat16().view(torch.int16).numpy() for name, parts in recorded.items()}
    np.savez(path, layers=LAYERS, lengths=[tokens.shape[1] for tokens in texts], **bits)


if __name__ == "__main__":
    main(sys.argv[1])
