"""The package's modules form layers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torchext

ROOT = Path(torchext.__file__).parents[1]


def find_imports(path):
    """Those inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_cycle():
    graph = {}
    for path in ROOT.glob("torchext/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        graph[module] = set(find_imports(path)) - {module}
    order = list(TopologicalSorter(graph).static_order())  # It raises for a cycle.
    assert order.index("torchext._sharding.call") < order.index("torchext._ops.softmax")
