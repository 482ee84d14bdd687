import subprocess
import sys
import unittest


def words(*flags):
    command = [sys.executable, "words.py", *flags]
    done = subprocess.run(command, input="b a b c b a", capture_output=True, text=True)
    return done.returncode, done.stdout.splitlines()


class Test(unittest.TestCase):
    def test_all(self):
        self.assertEqual(words(), (0, ["b 3", "a 2", "c 1"]))

    def test_top(self):
        self.assertEqual(words("--top", "2"), (0, ["b 3", "a 2"]))

    def test_usage_error(self):
        for wrong in ("0", "-1", "1.5", "x"):
            self.assertEqual(words("--top", wrong), (2, []))
