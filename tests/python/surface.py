"""Lists facts about the names that the manual shows, one a line, so that a compatible change only adds lines.

`make surface` runs this file to add the new ones to the record.
"""

import enum
import importlib
import inspect
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path

import typer.main

import spmul
from spmul.cli import app

ROOT = Path(__file__).parents[2]
INCLUDE = ROOT / "include"
RECORD = Path(__file__).with_name("data") / "public-surface.txt"


def _exported_symbols():
    for library in (Path(spmul.__file__).parent / "lib").rglob("*.so.*"):
        listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
        yield from (f"symbol {library.name}: {line.split()[-1]}" for line in listing.splitlines())


def _c_declarations():
    text = "".join(path.read_text() for path in INCLUDE.glob("spmul/*.h"))
    return " ".join(re.sub(r"/\*.*?\*/|//[^\n]*|^#[^\n]*", "", text, flags=re.DOTALL | re.MULTILINE).split())


def _c_signatures(text):
    yield from (f"c function {each}" for each in re.findall(r"SPMUL_API ([^;]*);", text))
    yield from (f"c function {each}" for each in re.findall(r"static inline ([^{]*) \{", text))
    yield from (f"c typedef {each}" for each in re.findall(r"typedef ([^;{]*);", text))


def _c_fields(body):
    for declaration in body.split(";")[:-1]:
        if pointer := re.search(r"\(\*(\w+)\)", declaration):
            yield pointer[1]
        else:
            yield from (re.search(r"(\w+)(\[\w+\])?$", each.strip())[1] for each in declaration.split(","))


def _c_numbers(text):
    """Constants, sizes and offsets, as the compiler sees them."""
    facts = []
    for body in re.findall(r"enum \{(.*?)\}", text):
        facts += [(f"c constant {name} = %ld", f"(long){name}") for name in re.findall(r"(SPMUL_\w+) =", body)]
    for body, name in re.findall(r"typedef struct \w+ \{(.*?)\} (\w+);", text):
        fields = list(_c_fields(body))
        if fields[0] != "struct_size":  # The others may grow at their ends.
            facts.append((f"c struct {name}: %zu bytes", f"sizeof({name})"))
        for field in fields:
            values = f"sizeof((({name}*)0)->{field}), offsetof({name}, {field})"
            facts.append((f"c struct {name}.{field}: %zu bytes at %zu", values))
    body = "".join(f'printf("{line}\\n", {values});' for line, values in facts)
    with tempfile.TemporaryDirectory() as folder:
        program = f"#include <spmul/spmul.h>\n#include <stdio.h>\nint main(void) {{ {body} }}"
        subprocess.run(["cc", "-xc", "-", f"-I{INCLUDE}", "-o", f"{folder}/list"], input=program, text=True, check=True)
        return subprocess.check_output(f"{folder}/list", text=True).splitlines()


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    if any(each.name.startswith("_") for each in parameters):
        return  # a constructor for the package's own use
    parameters = [each for each in parameters if each.name not in ("self", "cls")]
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    keywords = "".join(f" and {each.name}=" for each in required if each not in positional)
    for count in range(sum(each in positional for each in required), len(positional) + 1):
        yield f"python {name} takes {count} by position{keywords}"
    for each in parameters:
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"python {name}({each.name})" + ("" if each.default is each.empty else f" = {each.default!r}")
        if each in positional:
            yield f"python {name}({each.name}) is at {positional.index(each)}"


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("spmul")


def _python_object(name, value):
    yield f"python {name}" + (f" = {int(value)}" if isinstance(value, int) else "")
    if inspect.isfunction(value):
        yield from _signature(name, value)
    elif inspect.isclass(value):
        bases = [base for base in value.__mro__[1:] if base.__module__ == "builtins" or base.__name__ in spmul.__all__]
        yield from (f"python {name} is a {base.__name__}" for base in bases[:-1])
        ours = [base for base in value.__mro__ if _is_ours(base)]
        for member in {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}:
            if not member.startswith("_") or member in ("__init__", "__matmul__", "__rmatmul__"):
                found = inspect.getattr_static(value, member, None)
                yield from _python_object(f"{name}.{member}", getattr(found, "__func__", found))


def _python():
    names = ["spmul", *(module.name for module in pkgutil.walk_packages(spmul.__path__, "spmul."))]
    for name in (name for name in names if "._" not in name and name != "spmul.cli"):
        module = importlib.import_module(name)
        for member in getattr(module, "__all__", ()):
            yield from _python_object(f"{name}.{member}", getattr(module, member))


def _command(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = "".join(f" and {each.opts[0]}" for each in command.params if each.required and each not in arguments)
    for count in range(sum(each.required for each in arguments), len(arguments) + 1):
        yield f"command {name}: takes {count} by position{flags}"
    for each in command.params:
        default = inspect.signature(command.callback).parameters[each.name].default
        choices = [choice.value for choice in type(default)] if isinstance(default, enum.Enum) else []
        for label in [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts:
            yield f"command {name}: {label}{'...' if each.multiple or each.nargs < 0 else ''}"
            if not each.required:
                yield f"command {name}: {label} = {default.value if choices else default}"
            yield from (f"command {name}: {label} takes {choice}" for choice in choices)
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {inner}", subcommand)


def current():
    """Every fact that holds, whether the manual shows it or not."""
    text = _c_declarations()
    commands = _command("spmul", typer.main.get_command(app))
    return {*_exported_symbols(), *_c_signatures(text), *_c_numbers(text), *_python(), *commands}


def words_in_code(markdown):
    """A flag also counts as the keyword of the same name, since the manual says that they correspond."""
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", markdown, re.DOTALL))
    flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", code)
    return {*re.findall(r"\w+", code), *flags, *(flag.strip("-").replace("-", "_") for flag in flags)}


def names_in(fact):
    """The names that a program spells out in order to rely on a fact."""
    kind, _, rest = fact.partition(" ")
    if kind == "python":
        return set(re.findall(r"\b(?!__)\w+", rest.split()[0])) - {"spmul"}
    if kind == "command":
        command, _, detail = rest.partition(":")
        return {*command.split()[1:], *re.findall(r"^ (-[\w-]+)", detail)}
    return set(re.search(r"[ *]((?:spmul_|SPMUL_|cusparseLt)[\w.]+)(?:[():]| =|$)", fact)[1].split("."))


def shown(facts):
    """The headers are the manual's reference for C."""
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    words = words_in_code(pages)
    return {fact for fact in facts if fact.split()[0] in ("c", "symbol") or names_in(fact) <= words}


def unannounced(facts, changelog):
    """The facts for which no entry of the changelog's upgrade steps has every name."""
    steps = "".join(re.findall(r"^### Upgrading\n(.*?)(?=^#|\Z)", changelog, re.DOTALL | re.MULTILINE))
    entries = [words_in_code(entry) for entry in re.split(r"^- ", steps, flags=re.MULTILINE)]
    return sorted(fact for fact in facts if not any(names_in(fact) <= words for words in entries))


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | shown(current()))))
