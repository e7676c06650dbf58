"""Runs the samples in the README, the manual and the examples' pages.

The `python` and `sh` blocks of a page run in order in one empty folder. Python blocks share a namespace, and shell
blocks keep their folder and exports. A comment on the line before a block changes what is done with it:

    <!-- sample: cluster [INIT FLAGS] -->   first start ./cluster, set GAUSS_CLUSTER, and connect `db`
    <!-- sample: file NAME -->              save it
    <!-- sample: output -->                 its lines must be in what the last block printed; ... matches anything
    <!-- sample: skip REASON -->            leave it out
"""

import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import types
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.cluster import PATIENCE, run_gauss

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]

BLOCK = re.compile(r"^(?: *<!-- sample: (\w+) ?([^\n]*?) -->\n+)?( *)```(\w*)\n(.*?)^\3```$", re.MULTILINE | re.DOTALL)
SHELLS = ("sh", "bash", "shell")

# Stands in for the command, so that samples on the default ports can run beside a real cluster and each other.
SHIM = """#!/bin/sh
case " $* " in
  *" --base-port "*) ;;
  " init "*|" restore "*) set -- "$@" --base-port "$(head -n 1 {ports})"; tail -n +2 {ports} > {ports}.rest
                          mv {ports}.rest {ports} ;;
esac
exec {python} -P -m gauss "$@"
"""


class Sample(NamedTuple):
    line: int
    language: str
    directive: str
    argument: str
    text: str


def samples(text):
    return [
        Sample(text.count("\n", 0, match.start(5)), match[4], match[1] or "", match[2] or "", textwrap.dedent(match[5]))
        for match in BLOCK.finditer(text)
        if match[1] or match[4] in ("python", *SHELLS)
    ]


class Reader:
    """Someone who follows a page."""

    def __init__(self, tmp_path, monkeypatch, free_ports, manage_cluster, stack):
        self.monkeypatch, self.free_ports, self.manage_cluster = monkeypatch, free_ports, manage_cluster
        self.stack = stack
        self.tools, self.folder = tmp_path / "tools", tmp_path / "reader"
        self.module = types.ModuleType("samples")
        self.printed = ""
        self.tools.mkdir()
        self.folder.mkdir()
        shim = self.tools / "gauss"
        shim.write_text(SHIM.format(ports=shlex.quote(str(self.tools / "ports")), python=shlex.quote(sys.executable)))
        shim.chmod(0o755)
        monkeypatch.chdir(self.folder)
        monkeypatch.syspath_prepend(self.folder)
        monkeypatch.setitem(sys.modules, "samples", self.module)
        monkeypatch.setenv("PATH", f"{self.tools}:{Path(sys.executable).parent}:{os.environ['PATH']}")
        stack.callback(self.forget_modules)

    def follow(self, name, text):
        for sample in samples(text):
            where = f"{name}:{sample.line}"
            code = compile("\n" * sample.line + sample.text, name, "exec") if sample.language == "python" else None
            assert sample.directive in ("", "cluster", "file", "output", "skip"), where
            if sample.directive == "skip":
                assert sample.argument, f"{where} must say why it is skipped"
            elif sample.directive == "file":
                Path(sample.argument).parent.mkdir(parents=True, exist_ok=True)
                Path(sample.argument).write_text(sample.text)
                self.forget_modules()
            elif sample.directive == "output":
                self.expect(sample.text, where)
            else:
                if sample.directive == "cluster":
                    self.start_cluster(shlex.split(sample.argument))
                if code:
                    with redirect_stdout(io.StringIO()) as output:
                        exec(code, vars(self.module))
                    self.printed = output.getvalue()
                elif sample.language in SHELLS:
                    self.run_shell(sample.text, where)

    def start_cluster(self, flags):
        folder, port = Path.cwd() / "cluster", self.free_ports()
        assert not folder.exists(), "a page has one cluster"
        run_gauss("init", folder, "--base-port", port, *flags)
        cluster = self.manage_cluster(folder, port)
        cluster.start()
        self.monkeypatch.setenv("GAUSS_CLUSTER", str(folder))
        exec("import gauss", vars(self.module))
        self.module.db = self.stack.enter_context(cluster.connect())

    def run_shell(self, script, where):
        wanted = re.findall(r"gauss (?:init|restore)\b", script)
        (self.tools / "ports").write_text("".join(f"{self.free_ports()}\n" for _ in wanted))
        log, left = self.tools / f"{where.rpartition(':')[2]}.log", self.tools / "environment"
        # A file and not a pipe, which what runs in the background would hold open.
        with log.open("w") as output:
            shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", f"{script}\nenv -0 > {shlex.quote(str(left))}"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.stack.callback(end_group, shell)
        with suppress(subprocess.TimeoutExpired):
            shell.wait(2 * PATIENCE)
        self.printed = log.read_text(errors="replace")
        assert shell.returncode == 0, f"{where} ended with {shell.returncode}:\n{script}\n{self.printed}"
        for name, _, value in (entry.partition("=") for entry in left.read_text().split("\0")[:-1]):
            if name == "PWD":
                self.monkeypatch.chdir(value)
            if os.environ.get(name) != value:
                self.monkeypatch.setenv(name, value)

    def expect(self, text, where):
        lines = iter(self.printed.splitlines())
        for line in filter(None, map(str.strip, text.splitlines())):
            pattern = ".*".join(r"\s+".join(map(re.escape, re.split(r"\s+", part))) for part in line.split("..."))
            found = line == "..." or any(re.fullmatch(pattern, printed.strip()) for printed in lines)
            assert found, f"{where} shows {line!r}, but the sample printed:\n{self.printed}"

    def forget_modules(self):
        for name, module in list(sys.modules.items()):
            if (vars(module).get("__file__") or "").startswith(str(self.folder)):
                del sys.modules[name]


def end_group(shell):
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    shell.wait()


@pytest.fixture
def reader(tmp_path, monkeypatch, free_ports, manage_cluster):
    with ExitStack() as stack:
        yield Reader(tmp_path, monkeypatch, free_ports, manage_cluster, stack)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page.read_text())], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_sample_on_the_page_works(page, reader):
    if page.parent.parent.name == "examples":
        shutil.copytree(page.parent, reader.folder, dirs_exist_ok=True)
    reader.follow(str(page.relative_to(ROOT)), page.read_text())


@pytest.mark.parametrize(
    "page",
    [
        "```python\nassert False\n```",
        "```sh\nfalse\ntrue\n```",
        "```sh\necho one\n```\n<!-- sample: output -->\n```text\ntwo\n```",
        "<!-- sample: skip -->\n```sh\ntrue\n```",
    ],
)
def test_a_wrong_sample_is_caught(page, reader):
    with pytest.raises(AssertionError):
        reader.follow("page.md", page)
