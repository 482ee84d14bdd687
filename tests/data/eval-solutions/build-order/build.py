from graphlib import TopologicalSorter


def order(needs):
    return list(TopologicalSorter(needs).static_order())
