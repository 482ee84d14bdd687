import unittest

from text import slugify


class Test(unittest.TestCase):
    def test_words(self):
        self.assertEqual(slugify("  Hello,   World_2! "), "hello-world-2")

    def test_accents(self):
        self.assertEqual(slugify("Crème Brûlée"), "creme-brulee")

    def test_nothing_left(self):
        self.assertEqual(slugify("?!"), "")
