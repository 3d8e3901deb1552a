import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions and for type checkers count. The package's lazy names do not."""
    graph = grimp.build_graph("pib_jax", cache_dir=None)
    modules = graph.modules - {"pib_jax"}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == modules  # Or it names one.
