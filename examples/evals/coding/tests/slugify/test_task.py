import unittest

from text import slugify


class Test(unittest.TestCase):
    def test_words(self):
        self.assertEqual(slugify("  Hello,   World_2! "), "hello-world-2")

    def test_accents(self):
        self.assertEqual(slugify("Crème Brûlée"), "creme-brulee")

    def test_other_characters_part_the_words(self):
        self.assertEqual(slugify("a—b"), "a-b")
        self.assertEqual(slugify("Tokyo 東京 2020"), "tokyo-2020")

    def test_nothing_left(self):
        self.assertEqual(slugify("?!"), "")
