from shop import with_tax


def quote(cents):
    return f"{with_tax(cents, 20) / 100:.2f} with tax"
