from shop import prices


def total(lines):
    return sum(prices.with_tax(cents, 20) for cents in lines)
