"""What import-linter's layers do not hold."""

import ast
import graphlib
from collections import Counter

import grimp
from commands import ROOT


def test_no_modules_import_one_another_in_a_circle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("runner", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_no_two_public_classes_share_a_name():
    bodies = (ast.parse(path.read_text()).body for path in ROOT.glob("runner/**/*.py"))
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
