"""An agent whose plain functions all use the ORM, behind a plain view and an async view."""

from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.utils import timezone

from qi_core import Context, Runtime, hookimpl, sync, tool
from qi_core.commands import Command, Outcome
from qi_core.testing import Call, ScriptedModel
from shop.models import Order

seen = {}
"""The number of orders that each function has counted, and the time zone in which it did."""


def count_orders(where):
    seen[where] = [Order.objects.count(), timezone.get_current_timezone_name()]
    return seen[where][0]


@tool(approval=lambda arguments: count_orders("approval") > 0)
def orders(ctx: Context[str]) -> int:
    count_orders("tool")
    return Order.objects.filter(customer=ctx.context).count()


@tool
async def async_orders() -> int:
    return await Order.objects.acount()


class Shop:
    @hookimpl
    def qi_instructions(self):
        return f"There are {count_orders('instructions')} orders."

    @hookimpl
    def qi_check_step(self):
        count_orders("step")

    @hookimpl
    def qi_check_request(self):
        count_orders("request")

    @hookimpl
    def qi_usage(self):
        count_orders("usage")

    @hookimpl
    def qi_check_tool(self):
        count_orders("guard")

    @hookimpl
    def qi_event(self):
        count_orders("event")

    @hookimpl
    def qi_commands(self):
        count_orders("generator")
        yield Command(
            name="count",
            description="Count the orders",
            function=lambda _: Outcome(text=str(count_orders("command"))),
        )


runtime = Runtime(
    tools=[orders, async_orders],
    extensions=[Shop()],
    approve=lambda call: count_orders("approve") > 0,
)


def options_for(request):
    timezone.activate("Asia/Tokyo")
    model = ScriptedModel(Call(request.GET.get("tool", "orders")), answer_to)
    return {"model": model, "context": request.GET["customer"]}


def answer_to(request):
    return f"You have {request.messages[-1]['content']}."


@transaction.non_atomic_requests
def plain_chat(request):
    result = runtime.run_sync("How many?", **options_for(request))
    sync(runtime.command("/count"))
    return JsonResponse({"text": result.text, "notices": result.notices})


@transaction.non_atomic_requests
async def async_chat(request):
    result = await runtime.run("How many?", **options_for(request))
    await runtime.command("/count")
    return JsonResponse({"text": result.text, "notices": result.notices})


def atomic_chat(request):
    Order.objects.create(customer=request.GET["customer"])
    return plain_chat(request)


urlpatterns = [path("plain", plain_chat), path("async", async_chat), path("atomic", atomic_chat)]
