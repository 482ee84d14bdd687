def render(tasks):
    tasks = sorted(tasks, key=lambda it: -it.priority)
    return [f"[{'x' if it.done else ' '}] {it.title}" for it in tasks]
