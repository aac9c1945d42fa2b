from graphlib import TopologicalSorter

import pytest


def test_no_file_is_part_of_a_cycle():
    graph = pytest.importorskip("grimp").build_graph(
        "stoker", exclude_type_checking_imports=True, cache_dir=None
    )
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100
