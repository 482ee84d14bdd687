"""A store that wraps another, as one that adds encryption or metrics would."""

REQUIRED = ("create", "append", "read", "update", "list", "delete", "lease", "put_blob", "get_blob")


class Wrapped:
    """It has the nine required methods, and nothing else."""

    def __init__(self, store):
        for name in REQUIRED:
            setattr(self, name, getattr(store, name))
