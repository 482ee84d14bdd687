import unittest

from cache import Cache


class Test(unittest.TestCase):
    def setUp(self):
        self.cache = Cache(2)
        self.cache.put("a", 0)
        self.cache.put("b", 2)

    def test_reading_keeps(self):
        self.cache.get("a")
        self.cache.put("c", 3)
        self.assertEqual([*map(self.cache.get, "abc")], [0, None, 3])

    def test_replacing_drops_nothing(self):
        self.cache.put("b", 9)
        self.assertEqual([*map(self.cache.get, "ab")], [0, 9])

    def test_writing_keeps(self):
        self.cache.put("a", 9)
        self.cache.put("c", 3)
        self.assertEqual([*map(self.cache.get, "abc")], [9, None, 3])

    def test_a_miss_takes_no_room(self):
        cache = Cache(2)
        cache.put("a", 1)
        self.assertIsNone(cache.get("z"))
        cache.put("b", 2)
        self.assertEqual([*map(cache.get, "ab")], [1, 2])
