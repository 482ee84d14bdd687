import unittest

from build import order


class Test(unittest.TestCase):
    def test_each_once_and_in_order(self):
        done = order({"app": ["ui", "db"], "ui": ["core"], "db": ["core"]})
        self.assertEqual((done[0], sorted(done[1:3]), done[3:]), ("core", ["db", "ui"], ["app"]))

    def test_lone_target(self):
        self.assertEqual(order({"docs": []}), ["docs"])

    def test_cycle(self):
        self.assertRaises(ValueError, order, {"a": ["a"]})
        self.assertRaises(ValueError, order, {"a": ["b"], "b": ["a"]})

    def test_long_chain(self):
        self.assertEqual(order({n: [n + 1] for n in range(5000)}), [*range(5000, -1, -1)])
