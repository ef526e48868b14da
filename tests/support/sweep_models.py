"""Judges every model type of transformers, or the named ones. `make models` runs it, and writes a page of docs."""

import argparse
import functools
import json
import multiprocessing
import os
import signal
import sys
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
}

import transformers

from tests.support import hybrid_models, tiny_models

SECONDS = 300  # for one model
INTRODUCTION = """\
# Models of transformers

`make models` writes this page. It builds each model type tiny, with random weights, and compares
`attn_implementation="jattn"` with eager attention in float32 on a CPU, to a relative error of {tolerance}. The cases
are a plain batch, a padded one, packed documents, and generation with a dynamic and with a static cache, as far as
eager attention runs them. Models of images and sound get a plain batch. Multimodal ones get text, and an image only if
they need one. A packed row must give what its documents give alone, or what eager attention gives for the row: some
models never pass their positions on. SDPA is a second reference in the few models that magnify rounding, whose padding
reaches other tokens, or whose eager attention contradicts itself. A type that is not listed could not be built tiny, or
eager attention ran no case on it.
[From PyTorch](torch.md#transformers) explains the paths.

| Path | {versions} |
|---|{rules}
"""
HYBRIDS = """
## Recurrent layers

[`apply`](torch.md#hybrid-models) also serves these layers. The cases are the same, with gradients besides, and here a
packed row must give what its documents give alone. Where a layer is not served, or does not get the model's keywords,
packed documents raise an error.

| Model | Served | Not served | Packed documents |
|---|---|---|---|
"""
_MASKED = """\
Some layers have a bias, or a mask that the model builds or changes. For some models with an indexer,
[`apply`](torch.md#latent-and-sparse-models) does without."""
PATHS = {
    "lengths": ("Lengths, windows and rules", "They skip tiles, and take no quadratic memory."),
    "mask": ("A mask or a bias", _MASKED),
    "its own": ("Their own code", "They compute attention themselves, or have none, and never call jattn."),
    "refused": ("Refused", "They raise an error that names jattn and the cause."),
}


class Overtime(BaseException):
    """Nothing that a case catches."""


def judge(function, name):
    def give_up(*_):
        raise Overtime

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS)
    try:
        return function(name)
    except Overtime:
        return tiny_models.Verdict("", {"any": f"took over {SECONDS} s"})
    finally:
        signal.alarm(0)


def sweep(function, names):
    verdicts = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count(), 12), context) as workers:
        for name, verdict in zip(names, workers.map(functools.partial(judge, function), names), strict=True):
            print(name, verdict or "is left out", flush=True)
            if verdict is not None:
                verdicts[name] = verdict
    return verdicts


def page(results, hybrids):
    """Both have the verdicts under each version. A model's entry is that under the last version that has it."""
    versions = " | ".join(f"transformers {version}" for version in results)
    text = INTRODUCTION.format(tolerance=tiny_models.TOLERANCE, versions=versions, rules="---|" * len(results))
    for path, (title, _) in PATHS.items():
        counts = (sum(x[0] == path for x in verdicts.values()) for verdicts in results.values())
        text += f"| {title} | {' | '.join(map(str, counts))} |\n"
    latest = {name: verdict for verdicts in results.values() for name, verdict in verdicts.items()}
    for path, (title, meaning) in PATHS.items():
        if names := [entry(name, *latest[name]) for name in sorted(latest) if latest[name][0] == path]:
            text += f"\n## {title}\n\n{meaning}\n\n{textwrap.fill(', '.join(names), 120, break_on_hyphens=False)}\n"
    return text + recurrent_layers(hybrids)


def recurrent_layers(hybrids):
    """Models with the same verdict share a row."""
    latest = {name: verdict for verdicts in hybrids.values() for name, verdict in verdicts.items()}
    rows = {}
    for name, (served, unserved, cases) in sorted(latest.items()):
        packed = {"right": "Kept apart", "refused": "Refused", None: "Not tried"}[cases.get("packed")]
        rows.setdefault(f"{', '.join(served)} | {'. '.join(unserved)} | {packed}", []).append(f"`{name}`")
    return HYBRIDS + "".join(f"| {', '.join(names)} | {cells} |\n" for cells, names in rows.items())


def entry(name, path, cases):
    refused = [case for case, result in cases.items() if result == "refused" and path != "refused"]
    return f"`{name}` (refused: {', '.join(refused)})" if refused else f"`{name}`"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the verdicts under several versions")
    parser.add_argument("--page", type=Path, help="where to write the page about all of them")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    faults = []
    for part, module in (("attention", tiny_models), ("hybrids", hybrid_models)):
        verdicts = sweep(module.judge, arguments.names or tiny_models.model_types())
        results.setdefault(part, {})[transformers.__version__] = verdicts
        faults += [f"{name}: {verdict.faults}" for name, verdict in verdicts.items() if verdict.faults]
    if arguments.results:
        arguments.results.write_text(json.dumps(results))
    if faults:
        sys.exit("\n".join(faults))
    if arguments.page:
        arguments.page.write_text(page(results["attention"], results["hybrids"]))


if __name__ == "__main__":
    main()
