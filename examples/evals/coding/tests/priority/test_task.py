import unittest

from todo import storage, view
from todo.model import Task


class Test(unittest.TestCase):
    def test_stored(self):
        [task] = storage.load(storage.dump([Task("a", priority=2)]))
        self.assertEqual(task.priority, 2)

    def test_older_files(self):
        [task] = storage.load('[{"title": "a", "done": true}]')
        self.assertEqual((task.done, task.priority), (True, 0))

    def test_order(self):
        tasks = [Task("c"), Task("b", True, priority=1), Task("a")]
        self.assertEqual(view.render(tasks), ["[x] b", "[ ] c", "[ ] a"])
