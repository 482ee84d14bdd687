"""Record a run once, and replay it offline. Needs OPENAI_BASE_URL and OPENAI_MODEL to record."""

import os
import tempfile
from pathlib import Path

from qi_core import Runtime
from qi_core.errors import ModelError
from qi_core.extensions import coding
from qi_core.models import ChatCompletions, Model
from qi_core.testing import RecordingModel, ReplayModel


def ask(model: Model, project: str, prompt: str) -> str:
    with Runtime(model=model, cwd=project, extensions=[coding(tools=["ls"])]) as runtime:
        return runtime.run_sync(prompt).text


real = ChatCompletions(
    os.environ["OPENAI_MODEL"],
    base_url=os.environ["OPENAI_BASE_URL"],
    api_key=os.environ.get("OPENAI_API_KEY"),
)

with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as project:
    file = Path(folder, "recording.jsonl")
    print(ask(RecordingModel(real, file, placeholders={"cwd": project}), project, "Is it empty?"))

    with tempfile.TemporaryDirectory() as other:
        print(ask(ReplayModel(file, placeholders={"cwd": other}), other, "Is it empty?"))
        try:
            ask(ReplayModel(file, placeholders={"cwd": other}), other, "Is it full?")
        except ModelError as error:
            print(*str(error).splitlines()[-2:], sep="\n")
