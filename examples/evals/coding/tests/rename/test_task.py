import unittest

import shop
from shop import invoice, prices, quote


class Test(unittest.TestCase):
    def test_new_name(self):
        self.assertEqual((shop.with_tax(100, 5), shop.__all__), (105, ["with_tax"]))

    def test_old_name_is_gone(self):
        self.assertFalse(any(hasattr(it, "calc") for it in (shop, prices, quote)))

    def test_callers(self):
        self.assertEqual((invoice.total([100, 50]), quote.quote(100)), (180, "1.20 with tax"))
