from emospike.data.connected_components import find_connected_components


def test_each_node_gets_the_lowest_index_in_its_component():
    assert find_connected_components(6, [(5, 3), (4, 0), (3, 1)]).tolist() == [0, 1, 2, 1, 0, 1]


def test_accept_edge_filters_edges_and_is_skipped_for_connected_nodes():
    checked_edges = []

    def accept_edge(first, second):
        checked_edges.append((first, second))
        return second != 3

    components = find_connected_components(4, [(0, 1), (1, 2), (0, 2), (2, 3)], accept_edge)
    assert components.tolist() == [0, 0, 0, 3]
    assert checked_edges == [(0, 1), (1, 2), (2, 3)]
