import unittest
from unittest import mock

import accounts


class Test(unittest.TestCase):
    def test_helper(self):
        self.assertEqual(accounts.normalize(" Jo@Example.org "), "jo@example.org")
        self.assertRaises(ValueError, accounts.normalize, "jo")
        self.assertRaises(ValueError, accounts.normalize, "jo@a@b")

    def test_both_use_it(self):
        with mock.patch.object(accounts, "normalize", return_value="same"):
            accounts.register(users := set(), "a")
            self.assertEqual(users, {"same"})
            accounts.unregister(users, "b")
            self.assertEqual(users, set())
