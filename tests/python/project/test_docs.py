"""The manual's samples run, its commands exist and its links lead somewhere. CONTRIBUTING.md gives the rules."""

import functools
import re
import runpy
import shlex
import subprocess
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main

import spmul
from spmul.cli import app

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("julia/**/README.md")])
FENCE = re.compile(r"^(?: *<!-- (?P<note>.*?) -->\n+)? *```(?P<language>\w*)\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)


class Sample(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    note: str

    @property
    def runs(self):
        return not self.note.startswith("not run")

    @property
    def needs_gpu(self):
        return self.note == "needs: gpu"

    def compiled(self):
        return compile("\n" * self.line + self.code, str(self.page), "exec")


def samples_of(page, *languages):
    text = page.read_text()
    for found in FENCE.finditer(text):
        if found["language"] in languages:
            line = text.count("\n", 0, found.start("code"))
            yield Sample(page, line, found["language"], textwrap.dedent(found["code"]), found["note"] or "")


def each_sample(*languages):
    found = [sample for page in PAGES for sample in samples_of(page, *languages) if sample.runs]
    marked = [pytest.param(sample, marks=[pytest.mark.gpu] * sample.needs_gpu) for sample in found]
    return pytest.mark.parametrize("sample", marked, ids=lambda sample: f"{sample.page.name}:{sample.line}")


def python_pages():
    for page in PAGES:
        if samples := list(samples_of(page, "python")):
            yield pytest.param(samples, False, id=page.name)
        if any(sample.needs_gpu for sample in samples):
            yield pytest.param(samples, True, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("samples", "has_gpu"), list(python_pages()))
def test_python_samples_run(samples, has_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for sample in samples:
        code = sample.compiled()
        if sample.runs and (has_gpu or not sample.needs_gpu):
            exec(code, names)


def without_spacing(text):
    return "".join(text.split())


@functools.cache
def native_sources():
    paths = (
        path for folder in ("compat", "examples", "include", "src", "tests") for path in (ROOT / folder).rglob("*")
    )
    return [without_spacing(path.read_text()) for path in paths if re.fullmatch(r"\.([ch](pp)?|cuh?)", path.suffix)]


@pytest.mark.unsanitized
@each_sample("c", "cpp")
def test_native_samples_run_or_quote_code_that_does(sample, tmp_path):
    if "main(" not in sample.code:
        is_quoted = any(without_spacing(sample.code) in source for source in native_sources())
        assert is_quoted, "a sample without main must quote the project's own code"
        return
    library = Path(spmul.__file__).parent / "lib"
    compiler = ["cc", "-xc", "-std=c11"] if sample.language == "c" else ["c++", "-xc++", "-std=c++20"]
    flags = [f"-I{ROOT}/include", f"-L{library}", "-l:libspmul.so.0", f"-Wl,-rpath,{library}", "-lm"]
    subprocess.run([*compiler, "-Wall", "-Werror", "-", *flags], input=sample.code, text=True, cwd=tmp_path, check=True)
    subprocess.run(tmp_path / "a.out", cwd=tmp_path, check=True)


def parse_command(words):
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", {}):
        command = command.commands[words.pop(0)]
    assert not hasattr(command, "commands") or words[0].startswith("-"), f"spmul has no command {words[0]}"
    command.make_parser(command.context_class(command, **command.context_settings)).parse_args(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for sample in samples_of(page, "sh", "bash", "console"):
        lines = sample.code.replace("\\\n", " ")
        for program, rest in re.findall(
            r"^(?:\$ )?(?:\w+=\S+ )*(?:\S*/)?(spmul|make) ([^|&>\n]*)", lines, re.MULTILINE
        ):
            if sample.language == "console" and f"$ {program} {rest}" not in lines:
                continue  # a command's output
            words = shlex.split(rest, comments=True)
            if program == "make":
                assert {word for word in words if "=" not in word} <= set(targets)
            else:
                parse_command(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!\w+:)([^)#\s]+)", re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text())))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_python_example(capsys):
    runpy.run_path(str(ROOT / "examples/linear.py"), run_name="__main__")
    assert "equals the dense layer" in capsys.readouterr().out
