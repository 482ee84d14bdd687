class Cache:
    """Holds up to `size` values, and drops the one that was read or written longest ago."""

    def __init__(self, size):
        self.size = size
        self.values = {}

    def get(self, key):
        if key in self.values:
            self.values[key] = self.values.pop(key)
        return self.values.get(key)

    def put(self, key, value):
        self.values.pop(key, None)
        if len(self.values) >= self.size:
            del self.values[next(iter(self.values))]
        self.values[key] = value
