"""Runs every check that needs a GPU, in under ten minutes and with nothing installed: `python tools/run_on_gpu.py`.

It runs tests/gpu, `check` on every op, the driver and the benchmarks, and writes what they print to one file.
With --rehearse it needs no GPU, and runs every kind of step at tiny sizes in Triton's interpreter.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SECONDS_FOR_CHECKS, SECONDS_IN_ALL, SECONDS_TO_STOP = 300, 555, 10

HALFMAX = "-m gpu.stand_in"
ROW_OPS = ["softmax", "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward"]
OWN_FORM = ["logsumexp", "cross_entropy"]
"""The ops whose defaults are not what `check` expects."""
LENGTHS = [8, 128, 1024, 8192, 32768, 50257, 262144]


class Step(NamedTuple):
    title: str
    arguments: str
    """Python's."""
    finding: str = ""
    """If given, the step should fail, and print this."""


class Outcome(NamedTuple):
    step: Step
    verdict: str
    seconds: float
    output: str


def checks(rehearse):
    workers = f"--numprocesses {max(1, (os.cpu_count() or 1) * 2 // 3)} --dist worksteal"
    tests = "-k test_harness" if rehearse else workers if importlib.util.find_spec("xdist") else ""
    check = f"{HALFMAX} check --device cuda" + " --widths 64 --layouts packed" * rehearse
    sizes = "-n 2 -c 40 -H 3 -W 4 -i 2" if rehearse else "-n 128 -c 1500 -H 1 -W 1"
    return [
        Step("versions", f"{HALFMAX} info --device cuda"),
        Step("tests/gpu", f"-m pytest tests/gpu --quiet --tb=short {tests}"),
        *[
            Step(f"check {op}", f"{check} {'gpu.subjects' if op in OWN_FORM else 'halfmax'}:{op} --op {op}")
            for op in [*ROW_OPS, "cross_entropy", "log_prob", "entropy"]
        ],
        Step("check a float16 sum", f"{check} gpu.subjects:narrow_sum --op log_softmax_backward", "narrow-accumulator"),
        Step("driver", f"{HALFMAX} driver --device cuda softmaxfp16 {sizes} -a 2 -m 0"),
    ]


def benchmarks(rehearse):
    """The most telling come first, in case time runs out."""

    def bench(title, ops, dtypes, shapes=()):
        shapes = ["4x40"] if rehearse else shapes
        options = f"--op {','.join(ops)} --dtype {dtypes}" + "".join(f" --shape {each}" for each in shapes)
        return Step(title, f"{HALFMAX} bench --device cuda {options}")

    large = [f"{2**26 // length}x{length}" for length in LENGTHS]
    steps = [
        bench("the grid, forward", ROW_OPS[:3], "bfloat16"),
        bench("large inputs, forward", ["softmax", "logsumexp"], "bfloat16", large),
        Step(
            "the cost of a float32 sum", "-m gpu.subjects " + ("4x40" if rehearse else "128x1500 65536x1500 8192x8192")
        ),
        bench("the grid, backward", ROW_OPS[3:], "bfloat16"),
        bench("the losses", ["cross_entropy+backward", "log_prob_and_entropy"], "bfloat16", ["vocabulary", large[-2]]),
    ]
    if not rehearse:  # Its scenes are too large for the interpreter.
        steps.append(Step("Gaussians", f"{HALFMAX} bench --gaussians --device cuda"))
    return [
        *steps,
        bench("large inputs, backward", ["log_softmax_backward"], "float16", large),
        bench("the grid in float32", ["softmax"], "float32"),
    ]


def run(step, deadline, environment):
    start = time.monotonic()
    if start >= deadline:
        return Outcome(step, "no time left", 0, "")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *step.arguments.split()]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            status = process.wait(deadline - start)
        except subprocess.TimeoutExpired:
            status = None
            stop(process)
        log.seek(0)
        output = log.read()
    passed = status == bool(step.finding) and step.finding in output
    verdict = "out of time" if status is None else "passed" if passed else "FAILED"
    return Outcome(step, verdict, time.monotonic() - start, output)


def stop(process):
    """An interrupt first, on which pytest still prints its summary."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def report(outcomes, rehearse):
    title = "A rehearsal in the interpreter, whose times mean nothing" if rehearse else "halfmax on a GPU"
    lines = [f"# {title}", "", "| step | verdict | seconds |", "|---|---|---|"]
    lines += [f"| {each.step.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        lines += [
            "",
            f"## {each.step.title}",
            "",
            "```",
            f"$ python {each.step.arguments}",
            each.output.rstrip(),
            "```",
        ]
    return "\n".join(lines) + "\n"


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"), help="default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="use the interpreter")
    options = parser.parse_args()
    if not options.rehearse and not has_gpu():
        parser.error("PyTorch sees no GPU; --rehearse runs the steps in the interpreter")
    try:
        options.output.write_text("")
    except OSError as error:
        parser.error(f"cannot write --output: {error}")

    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT / "src"), str(ROOT / "tests"), *filter(None, [os.getenv("PYTHONPATH")])]
        ),
        "HALFMAX_CACHE_DIR": str(ROOT / ".pytest_cache/kernels"),
        "TRITON_CACHE_DIR": str(ROOT / ".pytest_cache/triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "COLUMNS": "160",
        **({"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {}),
    }
    outcomes = []

    def note(outcome):
        outcomes.append(outcome)
        options.output.write_text(report(outcomes, options.rehearse))
        print(f"{outcome.step.title}: {outcome.verdict}", flush=True)

    # Compiling takes most of the time. So the benchmarks run beside the checks to fill the caches, and again alone.
    checked, timed = checks(options.rehearse), benchmarks(options.rehearse)
    warm_up = [] if options.rehearse else timed
    deadline = start + (SECONDS_IN_ALL if options.rehearse else SECONDS_FOR_CHECKS)
    with ThreadPoolExecutor(1 if options.rehearse else len(checked + warm_up)) as pool:
        running = [pool.submit(run, step, deadline, environment) for step in checked + warm_up]
        for future in running[: len(checked)]:
            note(future.result())
    for step in timed:
        note(run(step, start + SECONDS_IN_ALL, environment))
    print(f"The results are in {options.output}")
    return any(each.verdict != "passed" for each in outcomes)


def has_gpu():
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    sys.exit(main())
