"""A store that wraps another, as one that adds encryption or metrics would."""

REQUIRED = ("create", "append", "read", "update", "list", "delete", "lease", "put_blob", "get_blob")


class Wrapped:
    """A store with the nine required methods, and none of the optional ones."""

    def __init__(self, store):
        for name in REQUIRED:
            setattr(self, name, getattr(store, name))
