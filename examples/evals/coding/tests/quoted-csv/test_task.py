import unittest

from contacts import parse


class Test(unittest.TestCase):
    def test_plain(self):
        self.assertEqual(parse("name,city\nAda,London\n"), [{"name": "Ada", "city": "London"}])

    def test_quoted(self):
        rows = parse('name,note\n"Doe, Jo","says ""hi""\ntwice"\n')
        self.assertEqual(rows, [{"name": "Doe, Jo", "note": 'says "hi"\ntwice'}])

    def test_blank_lines(self):
        self.assertEqual(parse("name\n\nAda\n\n"), [{"name": "Ada"}])
        self.assertEqual(parse("\nname\nAda\n"), [{"name": "Ada"}])

    def test_blank_line_in_quotes(self):
        self.assertEqual(parse('note\n"one\n\ntwo"\n'), [{"note": "one\n\ntwo"}])
