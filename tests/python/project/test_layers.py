"""Includes and imports point one way: front ends -> api -> back ends -> core."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]

# Each part of the native code, and the other parts that it may include.
PARTS = {
    "include": [],
    "src/core": ["include"],
    "src/reference": ["include", "src/core"],
    "src/cpu": ["include", "src/core", "src/reference"],
    "src/cuda": ["include", "src/core"],
    "src/api": ["include", "src/core", "src/reference", "src/cpu", "src/cuda"],
    "compat": ["include"],
    "python/native": ["include"],
    "examples": ["include"],
}

# Each front end of the package, and the others that it may import. The rest of the package imports none of them.
FRONT_ENDS = {
    "torch": [],
    "compat": [],
    "models": ["torch"],
    "_vllm": ["torch"],
    "_bench": ["torch", "compat"],
    "cli": ["torch", "compat", "models", "_bench"],
    "__main__": ["cli"],
}


def part_of(path):
    (part,) = (part for part in PARTS if path.is_relative_to(ROOT / part))
    return part


def includes():
    """For each native source file, the files of this project that it includes."""
    graph = {}
    for folder in ("include", "src", "compat", "python/native", "examples"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"):
                names = re.findall(r'^#include ["<](.*?)[">]', path.read_text(), re.MULTILINE)
                found = (base / name for name in names for base in (path.parent, ROOT / "src", ROOT / "include"))
                graph[path] = {each.resolve() for each in found if each.is_file()}
    return graph


def imports():
    """For each module of the package, the ones that it imports, inside functions too."""
    paths = (path for path in (ROOT / "python/spmul").rglob("*") if path.suffix in (".py", ".pyi"))
    files = {".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path for path in paths}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {}
    for module, path in files.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                names |= {name if name in files else node.module for name in inner}
        graph[module] = names & files.keys()
    return graph


def front_end_of(module):
    return next((name for name in module.split(".")[1:2] if name in FRONT_ENDS), None)


def test_each_part_includes_only_those_below_it():
    edges = [(source, target) for source, targets in includes().items() for target in targets]
    assert len(edges) > 100
    assert not [(a, b) for a, b in edges if part_of(b) not in (part_of(a), *PARTS[part_of(a)])]


def test_no_header_includes_itself():
    graphlib.TopologicalSorter(includes()).prepare()


def test_each_front_end_imports_only_those_below_it():
    edges = [(source, target) for source, targets in imports().items() for target in targets]
    assert len(edges) > 100
    allowed = {None: {None}} | {name: {None, name, *below} for name, below in FRONT_ENDS.items()}
    assert not [(a, b) for a, b in edges if front_end_of(b) not in allowed[front_end_of(a)]]


def test_few_files_ask_which_format_a_weight_has():
    sources = [path for path in includes() if path.is_relative_to(ROOT / "src")]
    asking = {path.name for path in sources if re.search(r"[.>]bits [!=]= 0|holds_alternative", path.read_text())}
    assert asking == {"format.hpp", "weights.cpp", "quantize.cpp"}


def test_no_module_imports_itself():
    graphlib.TopologicalSorter(imports()).prepare()
