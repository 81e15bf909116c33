"""The exported package: one module for each target, their kernels, their guards and the runtime."""

import ast
import contextlib
import functools
import json
import keyword
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import CalledProcessError

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import BadInput
from kernelgrove.core.export.folder import check_destination, write_package
from kernelgrove.core.export.formatting import formatted
from kernelgrove.core.export.templates import render
from kernelgrove.core.types import Finish, Target

__all__ = ["check_destination", "module_name", "render_package", "tidied", "write_package"]

_TAKEN = ("apply", "remove", "stats", "kernels", "benchmark", "workload", "partial", "nn", "test_model")
_KERNELS_INIT = '"""The kernels that the modules beside this folder launch."""\n'
_RUNTIME_IMPORT = re.compile(r"^from \.(_\w+) import", re.MULTILINE)
_PLAIN = Finish()


def render_package(winners: Sequence[tuple[Target, Candidate]], finish: Finish = _PLAIN) -> dict[str, str]:
    """Relative path to text. A candidate's files go in exactly as they are."""
    package: dict[str, str] = {}
    guards = {}
    for target, candidate in winners:
        if (name := module_name(target)) in guards:
            raise BadInput(f"Two winners are for the target {target.name}.")
        guards[name] = json.loads(json.dumps({"paths": target.paths, **target.guards}))
        package |= _place(name, candidate, package)
    package["__init__.py"] = render("__init__.py", names=list(guards), finish=finish)
    if guards:
        package["_guards.py"] = render("_guards.py", guards=guards)
    return package | _runtime_for(package["__init__.py"])


def tidied(package: Mapping[str, str]) -> dict[str, str]:
    """Formats the Python files. One whose syntax tree would change stays as it is: that tree is what was approved."""
    tidy = dict(package)
    for path, source in package.items():
        if path.endswith(".py") and source != _runtime_files().get(path):
            with contextlib.suppress(SyntaxError, CalledProcessError):  # A kernel file that nothing imports.
                if ast.dump(ast.parse(text := formatted(source))) == ast.dump(ast.parse(source)):
                    tidy[path] = text
    return tidy


def module_name(target: Target) -> str:
    """The target's name in the package, and in `stats`."""
    name = target.name
    if not name.isidentifier():
        raise BadInput(f"The target's name {name!r} is not a Python name.")
    return f"fast_{name.lstrip('_')}" if name in _TAKEN or name.startswith("_") or keyword.iskeyword(name) else name


def _place(name: str, candidate: Candidate, package: dict[str, str]) -> dict[str, str]:
    for file in candidate.kernels:
        if not re.fullmatch(r"\w[\w.-]*", file, re.ASCII):
            raise BadInput(f"The kernel file name {file!r} is not a plain file name.")
    own = {"__init__.py": _KERNELS_INIT, **candidate.kernels} if candidate.kernels else {}
    kernels = {f"kernels/{file}": text for file, text in own.items()}
    if all(package.get(path, text) == text for path, text in kernels.items()):
        return {f"{name}.py": candidate.source, **kernels}
    # As a subpackage it finds its own `.kernels`, so no import in the approved code has to change.
    return {f"{name}/__init__.py": candidate.source} | {f"{name}/{path}": text for path, text in kernels.items()}


def _runtime_for(source: str) -> dict[str, str]:
    """The runtime files that a source imports, and those that they import."""
    found: dict[str, str] = {}
    waiting = [source]
    while waiting:
        for name in _RUNTIME_IMPORT.findall(waiting.pop()):
            if name != "_guards" and f"{name}.py" not in found:
                found[f"{name}.py"] = _runtime_files()[f"{name}.py"]
                waiting.append(found[f"{name}.py"])
    return found


@functools.cache
def _runtime_files() -> dict[str, str]:
    return {file.name: file.read_text("utf-8") for file in (Path(__file__).parents[1] / "runtime").glob("_*.py")}
