def page_count(items, size):
    """Return how many pages it takes to show the items, with `size` on each."""
    return (len(items) + size - 1) // size


def page(items, number, size):
    """Return the items of a page. The first page has the number 1."""
    return items[(number - 1) * size : number * size]
