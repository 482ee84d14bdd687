"""The project's own tests, for Django's test runner."""

import asyncio
import contextvars
import json
import os
import re
import sys
import threading
import time
import types
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import skipIf

from asgiref.sync import sync_to_async
from asgiref.testing import ApplicationCommunicator
from django.core.asgi import get_asgi_application
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import Func, IntegerField, TextField, Value
from django.db.models.expressions import RawSQL
from django.test import RequestFactory, TestCase, TransactionTestCase

from qi_core import Limits, Runtime, hookimpl, tool
from qi_core.errors import HookError
from qi_core.events import TextDelta, ToolEnd
from qi_core.extensions import tasks
from qi_core.testing import Call, Reply, ScriptedModel, make_context
from shop import views
from shop.models import Order

HAS_POOL = bool(connection.settings_dict["OPTIONS"].get("pool"))
OTHERS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() "
    "AND backend_type = 'client backend'"
)
tenant = contextvars.ContextVar("tenant", default="nobody")


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def plugin(**hooks):
    return types.SimpleNamespace(**{name: hookimpl(hook) for name, hook in hooks.items()})


def run(*functions, together=False, limits=None, extensions=(), **options):
    """Run one turn that calls each function as a tool, and return the results' texts."""
    tools = {f: tool(f, name=f"tool_{n}", **options) for n, f in enumerate({*functions})}
    calls = [Call(tools[function].name) for function in functions]
    model = ScriptedModel(*([Reply(calls=calls)] if together else calls), "done")
    runtime = Runtime(model=model, tools=tools.values(), limits=limits, extensions=extensions)
    with runtime, runtime.stream_sync("go") as events:
        return [event.result.text for event in events if isinstance(event, ToolEnd)]


def count():
    return Order.objects.count()


def evaluate(expression):
    return Order.objects.annotate(value=expression).first().value


def backend():
    return evaluate(Func(function="pg_backend_pid", output_field=IntegerField()))


class Views(TransactionTestCase):
    def setUp(self):
        Order.objects.bulk_create(Order(customer=name) for name in ("ann", "ann", "bob"))
        views.seen.clear()

    def assert_all_used_the_orm(self, answer):
        assert answer == {"text": "You have 2.", "notices": []}, answer
        places = (
            "tool approval approve instructions step request usage guard event generator command"
        )
        self.assertEqual(views.seen, {place: [3, "Asia/Tokyo"] for place in places.split()})

    async def get_over_asgi(self, path, query):
        scope = {"type": "http", "method": "GET", "path": path, "query_string": query.encode()}
        client = ApplicationCommunicator(get_asgi_application(), scope)
        await client.send_input({"type": "http.request"})
        await client.receive_output(30)
        body = (await client.receive_output(30))["body"]
        await client.wait(30)
        return json.loads(body)

    def test_plain_view_under_wsgi(self):
        self.assert_all_used_the_orm(self.client.get("/plain?customer=ann").json())

    def test_async_view_under_wsgi(self):
        self.assert_all_used_the_orm(self.client.get("/async?customer=ann").json())

    def test_plain_view_under_asgi(self):
        self.assert_all_used_the_orm(asyncio.run(self.get_over_asgi("/plain", "customer=ann")))

    def test_async_view_under_asgi(self):
        self.assert_all_used_the_orm(asyncio.run(self.get_over_asgi("/async", "customer=ann")))

    def test_async_orm_does_not_wait_for_the_thread_of_a_plain_view(self):
        answer = asyncio.run(self.get_over_asgi("/plain", "customer=ann&tool=async_orders"))
        self.assertEqual(answer["text"], "You have 3.")

    def test_a_tool_is_outside_the_transaction_of_the_request(self):
        atomic = connection.settings_dict["ATOMIC_REQUESTS"]
        answer = self.client.get("/atomic?customer=ann").json()
        self.assertEqual(answer["text"], "You have 2." if atomic else "You have 3.")

    def test_the_manual(self):
        page = Path(os.environ["SHOP_MANUAL"]).read_text()
        names = {"model": ScriptedModel(*[Call("orders"), "Two."] * 2), "__name__": "manual"}
        for code in re.findall(r"^```python\n(.*?)^```$", page, re.S | re.M):
            exec(code, names)
        request = RequestFactory().post("/", {"text": "How many?"})
        request.user = types.SimpleNamespace(username="ann")
        self.assertEqual(json.loads(names["chat"](request).content), {"text": "Two."})
        self.assertEqual(names["model"].requests[1].messages[-1]["content"], "[0,0]")
        Order.objects.all().delete()
        names["OrdersTest"]().test_orders()


class InATestCase(TestCase):
    def test_only_a_direct_call_sees_the_rows_of_the_test(self):
        Order.objects.create(customer="ann")
        self.assertEqual(run(count), ["0"])
        self.assertEqual(views.orders.function(make_context(context="ann")), 1)


class Hooks(TransactionTestCase):
    def test_order_holds_and_built_in_hooks_stay_on_the_loop(self):
        pieces, threads = [], set()

        def observer(name):
            def qi_event(event):
                if isinstance(event, TextDelta):
                    pieces.append((name, event.text, count()))

            return plugin(qi_event=qi_event)

        def note_thread(frame, event, argument):
            if "qi_core/extensions" in frame.f_code.co_filename:
                threads.add(threading.current_thread())

        words = [f"{number} " for number in range(100)]
        extensions = [tasks(), observer("a"), observer("b")]
        runtime = Runtime(model=ScriptedModel("".join(words)), extensions=extensions)
        threading.setprofile(note_thread)
        sys.setprofile(note_thread)
        try:
            asyncio.run(runtime.run("go"))
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        self.assertEqual(pieces, [(name, word, 0) for word in words for name in "ab"])
        self.assertEqual(threads, {threading.current_thread()})

    def test_hooks_and_approval_functions_have_a_deadline(self):
        self.addCleanup((release := threading.Event()).set)
        limits = Limits(hook_timeout=0.2)
        with self.assertRaisesRegex(HookError, "took over"):
            run(limits=limits, extensions=[plugin(qi_check_step=lambda: release.wait())])
        [text] = run(count, limits=limits, approval=lambda _: release.wait())
        self.assertEqual(text, "Denied: a guard could not check it")

    def test_a_variable_that_a_hook_sets_reaches_only_its_own_run(self):
        sets = plugin(qi_input=lambda: tenant.set("ann") and None)
        self.assertEqual(run(lambda: tenant.get(), extensions=[sets]), ["ann"])
        self.assertEqual(run(lambda: tenant.get()), ["nobody"])

    def test_a_hook_that_needs_the_loop_is_told_what_to_do(self):
        needs_loop = plugin(qi_check_step=lambda: asyncio.get_running_loop())
        with self.assertLogs("qi_core") as logs, self.assertRaisesRegex(HookError, "`async def`"):
            run(extensions=[needs_loop])
        self.assertIn("`async def`", logs.output[0])

    def test_an_observer_that_needs_the_loop_is_told_what_to_do(self):
        def qi_event():
            with closing(asyncio.sleep(0)) as coroutine:
                asyncio.create_task(coroutine).cancel()

        runtime = Runtime(model=ScriptedModel("ok"), extensions=[plugin(qi_event=qi_event)])
        with self.assertLogs("qi_core"):
            self.assertIn("`async def`", runtime.run_sync("go").notices[0])


class Connections(TransactionTestCase):
    def setUp(self):
        if not HAS_POOL:
            sql(f"SELECT count(pg_terminate_backend(pid)) {OTHERS}")
        count()
        self.backends = set()
        backend = type(connections["default"])
        connection_created.connect(self.note_backend, sender=backend)
        self.addCleanup(connection_created.disconnect, self.note_backend, sender=backend)

    def note_backend(self, connection, **_):
        # Asking for `connection.connection` would keep the connection to one session.
        self.backends.add(vars(connection)["connection"].info.backend_pid)

    def assert_few_opened_and_none_left(self, most):
        print(f"{self.id()}: {len(self.backends)} opened")
        self.assertTrue(1 <= len(self.backends) <= (4 if HAS_POOL else most), self.backends)
        wait_until(lambda: HAS_POOL or sql(f"SELECT count(*) {OTHERS}") == 0)

    def test_300_calls_in_a_run(self):
        self.assertEqual(run(*[count, lambda: sql("SELECT 0")] * 150), ["0"] * 300)
        self.assert_few_opened_and_none_left(1)

    def test_300_concurrent_calls(self):
        self.assertEqual(run(*[count] * 300, together=True, concurrent=True), ["0"] * 300)
        self.assert_few_opened_and_none_left(32)

    def test_300_runs(self):
        self.assertEqual([run(count) for _ in range(300)], [["0"]] * 300)
        self.assert_few_opened_and_none_left(10)

    def test_async_orm_in_a_blocking_call(self):
        async def acount():
            return await Order.objects.acount()

        self.assertEqual(run(*[acount] * 300), ["0"] * 300)
        self.assert_few_opened_and_none_left(1)

    def test_a_run_keeps_its_connection_while_it_waits(self):
        async def wait():
            await asyncio.sleep(2)

        run(count, wait, count)
        self.assert_few_opened_and_none_left(1)

    @skipIf(HAS_POOL, "Django's pool does its own checks.")
    def test_a_dead_connection_is_replaced(self):
        def in_transaction():
            with transaction.atomic():
                return count()

        own = sql("SELECT pg_backend_pid()")

        async def restart():
            return await sync_to_async(sql)(
                f"SELECT count(pg_terminate_backend(pid, 10000)) > 0 {OTHERS} AND pid <> {own}"
            )

        results = run(count, restart, count, restart, in_transaction)
        self.assertEqual(results, ["0", "true", "0", "true", "0"])

    def test_an_open_transaction_is_rolled_back(self):
        beginnings = [
            lambda: transaction.atomic().__enter__(),
            lambda: transaction.set_autocommit(False),
            lambda: sql("BEGIN"),
        ]
        for begin in beginnings:

            def leave_open(begin):
                begin()
                return Order.objects.create(customer="ann").customer

            def write():
                Order.objects.create(customer="bob")

            self.assertEqual(run(partial(leave_open, begin), count, write), ["ann", "0", ""])
            self.assertEqual([order.customer for order in Order.objects.all()], ["bob"])
            Order.objects.all().delete()

    @skipIf(HAS_POOL, "Django's pool keeps the settings of a connection.")
    def test_nothing_of_one_tenants_call_reaches_anothers(self):
        local = threading.local()

        def read():
            setting = sql("SELECT current_setting('app.tenant', true)")
            return [setting, tenant.get(), getattr(local, "tenant", None)]

        for statement in ("SET app.tenant = 'ann'", "SELECT set_config('app.tenant', 'a', false)"):

            def write(statement):
                sql(statement)
                tenant.set("ann")
                local.tenant = "ann"

            run(partial(write, statement))
            self.assertEqual(run(read), ['[null,"nobody",null]'])

    @skipIf(HAS_POOL, "Django's pool keeps the settings of a connection.")
    def test_a_connection_that_was_used_past_the_orm_stays_with_its_session(self):
        Order.objects.create(customer="ann")
        sql("CREATE FUNCTION enter() RETURNS text RETURN set_config('app.tenant', 'ann', false)")
        self.addCleanup(sql, "DROP FUNCTION enter")
        query = 'SELECT id, enter() FROM "shop_order"'
        arguments = ["app.tenant", "ann", False]

        def read():
            return evaluate(RawSQL("current_setting('app.tenant', true)", [])) or "nobody"

        def in_wrapper():
            with connection.execute_wrapper(lambda run, _, *rest: run(query, *rest)):
                count()

        def in_receiver():
            def receiver(connection, **_):
                connection.cursor().execute(query)

            connection.close()
            connection_created.connect(receiver)
            count()
            connection_created.disconnect(receiver)

        ways = {
            "callproc": lambda: connection.cursor().callproc("set_config", arguments),
            "cursor": lambda: sql(query),
            "chunked": lambda: (c := connection.chunked_cursor(), c.execute(query), c.fetchall()),
            "raw": lambda: list(Order.objects.raw(query)),
            "driver": lambda: (count(), connection.connection.execute(query)),
            "func": lambda: evaluate(
                Func(*map(Value, arguments), function="SET_CONFIG", output_field=TextField())
            ),
            "wrapper": in_wrapper,
            "receiver": in_receiver,
        }
        for name, way in ways.items():
            with self.subTest(name):
                self.assertEqual(run(partial(lambda way: way() and None, way), read)[1], "ann")
                self.assertEqual(run(read), ["nobody"])

    def test_all_of_the_orm_leaves_a_connection_shared(self):
        def work():
            with transaction.atomic():
                order, _ = Order.objects.select_for_update().get_or_create(customer="ann")
                Order.objects.bulk_create([Order(customer="bob"), Order(customer="bob")])
                Order.objects.filter(id=order.id).update(total=1)
            assert len([*Order.objects.iterator()]) == 3
            return Order.objects.all().delete()[0]

        self.assertEqual([run(work) for _ in range(30)], [["3"]] * 30)
        self.assert_few_opened_and_none_left(10)

    def test_an_abandoned_tool_keeps_its_connection_to_itself(self):
        release, ended = threading.Event(), threading.Event()

        def stuck():
            with transaction.atomic():
                Order.objects.create(customer="ann")
                release.wait()
                transaction.set_rollback(True)
            ended.set()

        first, second = run(stuck, count, timeout=2)
        release.set()
        self.assertEqual((first[:9], second, ended.wait(30)), ("Timed out", "0", True))

    def test_an_abandoned_tool_does_not_block_the_exit(self):
        [text] = run(lambda: threading.Event().wait(), timeout=0.1)
        self.assertEqual(text[:9], "Timed out")

    @skipIf(HAS_POOL, "Django's pool cannot be shared with a fork.")
    def test_a_forked_child_has_connections_of_its_own(self):
        Order.objects.create(customer="ann")
        parents = run(backend)
        if not (child := os.fork()):
            try:
                [own] = run(backend)
                os._exit(0 if own.isdigit() and [own] != parents else 1)
            finally:
                os._exit(2)
        self.assertEqual((os.waitpid(child, 0)[1], run(count)), (0, ["1"]))
