"""Run examples/web in Chromium, with a real server and a real database."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import pytest
from playwright.async_api import expect
from support import LEASE_SECONDS, ROOT, said, talk, until
from support.provider import HANG, Response, calls, chunk, refusal, says

from qi_core import Sessions
from qi_core.stores import open_store

pytestmark = pytest.mark.slow

expect.set_options(timeout=60_000)


class Service:
    """The example's uvicorn server. Its socket stays open when the server restarts."""

    def __init__(self, listener, folder, store_url, provider):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.store_url, self._socket, self._folder = store_url, listener.fileno(), folder
        self._env = {**os.environ, "STORE_URL": store_url, "BASE_URL": provider.url, "MODEL": "m"}
        self.log = folder / "server.log"

    def start(self):
        command = [sys.executable, "-B", "-m", "uvicorn", "app:app", "--fd", str(self._socket)]
        command += ["--app-dir", ROOT / "examples" / "web"]
        with open(self.log, "ab") as log:
            options = {"cwd": self._folder, "env": self._env, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(command, pass_fds=[self._socket], **options)

    def stop(self, how=signal.SIGKILL):
        self._process.send_signal(how)
        self._process.wait()


@pytest.fixture
def service(request, project, provider):
    url = f"sqlite:///{project}/chats.db"
    if getattr(request, "param", None) == "postgres":
        url = f"{request.getfixturevalue('dsn')}&lease_seconds={LEASE_SECONDS}"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (service := Service(listener, project, url, provider)).start()
        yield service
        service.stop()
    assert "Traceback" not in service.log.read_text()


@pytest.fixture
async def page(browser, service):
    page, errors = await browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    await page.goto(service.url)
    yield page
    await page.close()
    assert errors == []


async def send(page, text):
    await expect(page.locator("#send")).to_be_enabled()
    await page.fill("#text", text)
    await page.click("#send")


async def shows(page, *lines):
    await expect(page.locator("#lines p")).to_have_text(lines)


@pytest.mark.parametrize("service", ["sqlite", "postgres"], indirect=True)
async def test_the_server_restarts_between_the_question_and_the_approval(
    page, service, provider, project
):
    usage = {"prompt_tokens": 40, "completion_tokens": 2}
    provider.will(calls("refund", order=41, dollars=20), says("It is paid.", usage=usage))
    await send(page, "Refund order 41")
    await expect(page.locator("fieldset")).to_contain_text('"order": 41')
    second = await page.context.browser.new_page()
    await second.goto(page.url)
    await expect(second.locator("fieldset")).to_be_visible()
    service.stop()
    service.start()
    await page.reload()
    assert not (project / "refunds.log").exists()

    await page.click("text=Approve")
    await shows(page, "Refund order 41", "refund: Refunded $20.00.", "It is paid.")
    await expect(page.locator("#usage")).to_have_text("42 tokens")
    await second.click("text=Deny")
    await expect(second.locator("#notice")).to_contain_text("allowed already")
    await second.close()
    assert (project / "refunds.log").read_text() == "41 20.00\n"


async def test_a_question_and_a_denial_work_and_markup_is_shown_as_text(page, provider, project):
    markup = "<img src=x onerror=document.title=1>"
    provider.will(calls("clarify", question=markup), calls("refund", order=1, dollars=1))
    provider.will(says(markup))
    await send(page, markup)
    await expect(page.locator("fieldset pre")).to_have_text(markup)
    await page.get_by_label("Answer").fill("Order 1")
    await page.click("button:text('Answer')")
    await expect(page.locator("legend")).to_have_text("Run refund?")
    await page.click("text=Deny")
    denied = "refund: Denied: the user did not allow this call."
    await shows(page, markup, "clarify: Order 1", denied, markup)
    assert (await page.locator("img").count(), (project / "refunds.log").exists()) == (0, False)


async def test_a_stopped_turn_can_be_resumed_even_after_a_failure(page, provider):
    provider.will(Response([chunk(content="Half"), HANG]), refusal(401, "No key."), says("Whole."))
    await send(page, "Tell me")
    await shows(page, "Tell me", "Half")
    await page.click("#stop")
    await page.click("#resume")
    await expect(page.locator("#notice")).to_contain_text("No key.")
    await page.click("#resume")
    await shows(page, "Tell me", "Half", "Whole.")


async def test_a_client_that_goes_away_leaves_its_partial_answer(page, service, provider):
    provider.will(Response([chunk(content="Half"), HANG]))
    await send(page, "Tell me")
    await shows(page, "Tell me", "Half")
    id = page.url.partition("#")[2]
    await page.goto("about:blank")
    await until(provider.hung_up.is_set)
    async with open_store(service.store_url) as store, asyncio.timeout(60):
        while said(await Sessions(store).open(id)) != ["Tell me", "Half"]:
            await asyncio.sleep(0.02)


async def test_history_comes_in_pages(page, service):
    lines = [f"line {n}" for n in range(46)]
    async with open_store(service.store_url) as store:
        await talk(await Sessions(store).new(id="long"), *lines)
    await page.goto("about:blank")
    await page.goto(f"{service.url}/#long")
    await expect(page.locator("#send")).to_be_in_viewport()
    for start in (26, 6):
        await shows(page, *lines[start:])
        await page.click("#earlier")
    await shows(page, *lines)
    await expect(page.locator("#earlier")).to_be_hidden()
