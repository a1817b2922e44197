"""Reads records' fields off their source: Python keeps no field's docstring, and `--help` should import no pydantic."""

import ast
import itertools
import sys
from pathlib import Path
from typing import NamedTuple


class Declaration(NamedTuple):
    meaning: str
    role: str | None = None
    """This and `needs` are those of its Knob, if it has one."""
    needs: str | None = None


def declarations(source: Path, record: str) -> dict[str, Declaration]:
    """Of the fields in the body of one class."""
    classes = (node for node in ast.parse(source.read_bytes()).body if isinstance(node, ast.ClassDef))
    body = next((node.body for node in classes if node.name == record), [])
    return {
        ast.unparse(field.target): Declaration(_docstring(after), **_knob(field.annotation))
        for field, after in itertools.pairwise([*body, ast.Pass()])
        if isinstance(field, ast.AnnAssign)
    }


def meanings(record: type) -> dict[str, str]:
    """Each field's docstring, or else that of the field which it overrides."""
    ours = (base for base in reversed(record.__mro__[:-1]) if not base.__module__.startswith("pydantic"))
    return {
        key: declared.meaning
        for base in ours
        for key, declared in declarations(Path(str(sys.modules[base.__module__].__file__)), base.__name__).items()
        if declared.meaning
    }


def _docstring(statement: ast.stmt) -> str:
    return " ".join(ast.literal_eval(statement.value).split()) if isinstance(statement, ast.Expr) else ""


def _knob(annotation: ast.expr) -> dict[str, str | None]:
    for call in ast.walk(annotation):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "Knob":
            given = dict(zip(("role", "needs"), call.args, strict=False))
            given |= {str(named.arg): named.value for named in call.keywords if named.arg in ("role", "needs")}
            return {name: ast.literal_eval(value) for name, value in given.items()}
    return {}
