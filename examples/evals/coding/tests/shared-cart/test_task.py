import unittest

from cart import Cart


class Test(unittest.TestCase):
    def test_carts_are_apart(self):
        Cart().add("tea", 300)
        self.assertEqual(Cart().total(), 0)

    def test_the_given_list_is_left_alone(self):
        cart = Cart(given := [("tea", 300)])
        cart.add("jam", 250)
        self.assertEqual((cart.total(), given), (550, [("tea", 300)]))
