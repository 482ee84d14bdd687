import json

from todo.model import Task


def dump(tasks):
    return json.dumps([vars(it) for it in tasks])


def load(text):
    return [Task(**it) for it in json.loads(text)]
