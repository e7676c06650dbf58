"""Coverage-guided fuzzing: python -m tests.fuzz [--seconds N] [TARGET ...]. It needs the extra `fuzz`.

An input that fails is saved under build/fuzz/. Those for a running cluster may also need the ones that came before.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris

FINDINGS = Path("build/fuzz")


def fuzz(name, seconds, folder):
    with atheris.instrument_imports(include=["gauss"]):
        from tests.fuzz.mutation import mutate
        from tests.fuzz.targets import TARGETS

        target = TARGETS[name](folder)
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)

    def mutator(data, max_size, seed):
        return mutate(data, Random(seed))[:max_size] if seed % 4 else atheris.Mutate(data, max_size)

    def run(data):
        if data:
            target.run(data[0], data[1:])

    logging.disable()
    options = [f"-max_total_time={seconds}", "-timeout=60", "-rss_limit_mb=1024", "-max_len=65536", "-verbosity=0"]
    options += [f"-artifact_prefix={FINDINGS}/{name}-", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, os.fspath(corpus)], run, custom_mutator=mutator)
    atheris.Fuzz()


def campaign(names, seconds):
    """Each in a process of its own, since libFuzzer never returns."""
    from tests.fuzz.targets import TARGETS

    FINDINGS.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={seconds}", f"--in={folder}"]
            ended = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
        lines = [line for line in ended.stdout.splitlines() if not line.startswith("INFO")]
        runs = next((line.split()[-1] for line in lines if "number_of_executed_units" in line), "?")
        print(f"{name}: {runs} runs,", "\n".join(["FAILED", *lines]) if ended.returncode else "no finding", flush=True)
        failed = failed or ended.returncode != 0
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--in", dest="folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.folder:
        fuzz(given.targets[0], given.seconds, given.folder)
    sys.exit(campaign(given.targets, given.seconds))
