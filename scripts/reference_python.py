"""Turns the Python package's public names into Markdown. It parses the sources instead of importing
them, so it needs neither the library nor torch."""

import ast
import textwrap
from collections.abc import Iterator
from pathlib import Path

from reference_c import escaped

Definition = ast.ClassDef | ast.FunctionDef
MODULES = {
    "moekit": "__init__.py",
    "moekit.transformers": "transformers/__init__.py",
    "moekit.torch": "torch.py",
    "moekit.ops": "ops.py",
}


def documentation(node: ast.Module | Definition) -> str:
    return escaped(ast.get_docstring(node) or "")


def public(body: list[ast.stmt]) -> dict[str, Definition]:
    """Of a function with overloads, the last definition is the real one."""
    return {
        node.name: node
        for node in body
        if isinstance(node, Definition)
        and (not node.name.startswith("_") or node.name in ("__init__", "__call__"))
    }


def exported(path: Path) -> dict[str, tuple[Definition, Path]]:
    """What a module defines, or for a package what it takes from its private modules."""
    body = ast.parse(path.read_text()).body
    found = {name: (node, path) for name, node in public(body).items()}
    for node in body if path.name == "__init__.py" else ():
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            defined = exported(path.with_name(f"{node.module}.py"))
            found |= {each.name: defined[each.name] for each in node.names if each.name in defined}
    listed = [
        ast.literal_eval(node.value)
        for node in body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    ]
    # `open` is public, but is left out of __all__ so that a star import spares the built-in.
    return {name: found[name] for name in found if not listed or name in [*listed[0], "open"]}


def signature(name: str, function: ast.FunctionDef) -> str:
    """Without annotations, which are mostly `Any` or a type variable for "array or tensor"."""
    if any("property" in ast.unparse(decorator) for decorator in function.decorator_list):
        return name
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    for arguments in (function.args.posonlyargs, function.args.args):
        arguments[:] = [each for each in arguments if each.arg not in ("self", "cls")]
    return f"{name}({ast.unparse(function.args)})"


def block(code: str) -> str:
    return f"```python\n{code}\n```"


def describe_function(name: str, function: ast.FunctionDef) -> Iterator[str]:
    lines = textwrap.wrap(signature(name, function), 100, subsequent_indent="    ")
    yield block("\n".join(lines))
    yield documentation(function)


def describe_class(node: ast.ClassDef, path: Path) -> Iterator[str]:
    yield documentation(node)
    fields = [
        each
        for each in node.body
        if isinstance(each, ast.AnnAssign) and not ast.unparse(each.target).startswith("_")
    ]
    if fields:  # taken from the source, to keep their comments
        lines = path.read_text().splitlines()
        start = fields[0].lineno - 1
        while lines[start - 1].lstrip().startswith("#"):
            start -= 1
        yield block(textwrap.dedent("\n".join(lines[start : fields[-1].end_lineno])))
    for name, method in public(node.body).items():
        own_names = {"__init__": node.name, "__call__": node.name.lower()}
        if isinstance(method, ast.FunctionDef):
            yield from describe_function(own_names.get(name, f"{node.name}.{name}"), method)


def named_values(path: Path) -> Iterator[str]:
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("Literal["):
            yield ast.unparse(node)


def page(package: Path) -> Iterator[str]:
    yield "# The Python package"
    for module, file in MODULES.items():
        names = dict(sorted(exported(package / file).items(), key=lambda item: item[0].lower()))
        yield f"## {module}"
        yield documentation(ast.parse((package / file).read_text()))
        yield " · ".join(f"[{name}](#{(module + name).replace('.', '').lower()})" for name in names)
        for name, (node, path) in names.items():
            yield f"### {module}.{name}"
            if isinstance(node, ast.ClassDef):
                yield from describe_class(node, path)
            else:
                yield from describe_function(name, node)
    yield "## Named values"
    yield block("\n".join(named_values(package / "_structs.py")))
