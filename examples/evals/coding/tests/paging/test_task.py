import unittest

from paging import page, page_count


class Test(unittest.TestCase):
    def test_count(self):
        self.assertEqual([page_count("x" * n, 3) for n in (0, 1, 3, 4, 6)], [0, 1, 1, 2, 2])

    def test_page(self):
        self.assertEqual([page("abcde", n, 2) for n in (1, 2, 3, 4)], ["ab", "cd", "e", ""])
