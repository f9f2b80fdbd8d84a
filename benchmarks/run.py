"""Run every benchmark, each in its own process, and print the tables of docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from timing import spread

LIBRARIES = ("nnsight", "transformer_lens", "tdhook", "torchlens")
OWN_CONTENDERS = {
    "hooks_without_a_copy": "Hooks without a copy",
    "accessmix": "accessmix",
    "accessmix_prepared": "accessmix, one capture entered again",
}
# Case -> label -> what is measured, and its limit; a negative limit is a least value.
TARGETS = {
    "registration_off": {"off": ("Registration with capture off, in empty method calls", 4)},
    "gpt2": {"time": ("GPT-2, every block captured: time", 1.02)},
    "attention": {
        "queries": ("GPT-2, every layer's queries: time", 1.05),
        "weights": ("GPT-2, every layer's attention weights, against eager attention: time", 1.1),
    },
    "unselected": {"time": ("A module beside one with a function site: time", 1.02)},
    "aux_losses": {
        "time": ("`WithAuxLosses` step, eager: time", 1.03),
        "memory": ("`WithAuxLosses` step, eager: peak memory", 1.05),
    },
    "aux_losses_inductor": {
        "time": ("`WithAuxLosses` step, inductor: time", 1.03),
        "memory": ("`WithAuxLosses` step, inductor: peak memory", 1.05),
    },
    "function_terms_inductor": {
        "time": ("The same with terms on function sites: time", 1.03),
        "memory": ("The same with terms on function sites: peak memory", 1.05),
    },
    "trainer_step": {
        "time": ("`Trainer` step with an early exit: time", 1.03),
        "memory": ("`Trainer` step with an early exit: peak memory", 1.05),
    },
    "grpo_step": {"time": ("`GRPOTrainer` step with a term: time", 1.05)},
    "mtp": {
        "time": ("A step with `mtp`: time", 1.05),
        "memory": ("A step with `mtp`: peak memory", 1),
    },
    "recomputed_exits": {"memory": ("Twelve recomputed exits against one: peak memory", 1.2)},
    "measured_gradients": {"time": ("A step with `measure_gradients`: time", 1.03)},
    "monitor": {
        "every=1": ("`monitor` on every leaf of ResNet-18, opened for one step: time", 1.15),
        "kept open": ("The same, open for four steps: time", 1.15),
        "every=10": ("The same with `every=10`, open for ten steps: time", 1.02),
    },
    "dump": {
        "rate": ("`dump` of 5 GB: rate, against a plain file", -0.8),
        "rate, synced": ("The same, against a plain file that is synced too", -0.8),
        "MiB": ("`dump` of 5 GB: growth of peak memory, in MiB", 256),
    },
    "dump_batches": {"rate": ("Shuffled `batches`: rate, against a NumPy memory map", -0.8)},
    "scaling": {
        **{
            name: (f"Time for 10,000 against 1,000 {name}", 12)
            for name in ("modules", "sites", "calls")
        },
        "checkpointed blocks": ("Time for 1,000 against 100 checkpointed blocks", 12),
    },
    "dump_shards": {
        work: (f"Time for 2,000 against 200 shards, {work}", 12) for work in ("writing", "loading")
    },
    "importing": {"ms": ("`import accessmix` after torch, in ms", 150)},
}


def measure(python, script, *arguments):
    command = [python, Path(__file__).with_name(script), *arguments]
    start = time.monotonic()
    done = subprocess.run(
        command,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{script} {' '.join(arguments)} failed:\n{done.stderr}")
    # The tables alone go to the standard output, so that it can be pasted.
    print(f"[{' '.join(arguments)}: {time.monotonic() - start:.0f} s]", file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def shown(values):
    middle, low, high = (f"{v:,.0f}" if abs(v) >= 100 else f"{v:#.3g}" for v in spread(values))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def target_row(work, values, limit):
    median = spread(values)[0]
    met = median <= limit if limit > 0 else median >= -limit
    bound = f"at most {limit}" if limit > 0 else f"at least {-limit}"
    return f"| {work} | {shown(values)} | {bound} | {'met' if met else '**missed**'} |"


def peers(options):
    """Prints the contenders' table, and returns the rows for the targets that compare with them.

    A peer whose Python wasn't given is left out.
    """
    print("| Contender | Added µs for each site | Against hooks that clone |\n|---|---|---|")
    found = {}
    for name in (*OWN_CONTENDERS, *(LIBRARIES if options.peers else ())):
        python = options.peers if name in LIBRARIES else sys.executable
        result = measure(python, "peers.py", "capture", name)
        found[name] = result["ratio"]
        label = OWN_CONTENDERS.get(name) or f"{name} {result['version']}"
        print(f"| {label} | {shown(result['microseconds'])} | {shown(result['ratio'])} |")
    print()
    rows = [
        target_row("48 layers: added time, against hooks that clone", found["accessmix"], 1.1),
        target_row("The same with one capture, entered again", found["accessmix_prepared"], 1.0),
    ]
    if options.nemo:
        ours = measure(sys.executable, "peers.py", "register", "accessmix")
        nemo = measure(options.nemo, "peers.py", "register", "nemo")
        print(
            f"One registration with the flag on takes {shown(ours['microseconds'])} µs, "
            f"and {shown(nemo['microseconds'])} µs in NeMo {nemo['version']}.\n"
        )
        cheaper = [spread(nemo["ratio"])[0] / ratio for ratio in ours["ratio"]]
        rows.append(
            target_row("Registration with the flag on: times cheaper than NeMo's", cheaper, -15)
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["peers", *TARGETS])
    parser.add_argument("--peers", help="a Python that has the peer libraries")
    parser.add_argument("--nemo", help="a Python that has NeMo")
    options = parser.parse_args()
    if unknown := set(options.cases) - {"peers", *TARGETS}:
        parser.error(f"no case is named {sorted(unknown)}. Choose from {['peers', *TARGETS]}.")
    rows = peers(options) if "peers" in options.cases else []
    print("| Work | Measured | Target | |\n|---|---|---|---|", *rows, sep="\n", flush=True)
    for case in TARGETS:
        if case in options.cases:
            measured = measure(sys.executable, "cases.py", case)
            for label, (work, limit) in TARGETS[case].items():
                print(target_row(work, measured[label], limit), flush=True)


if __name__ == "__main__":
    main()
