"""langgraph's usual agent, with its SQLite checkpointer at its lightest: written once a turn."""

import asyncio

from job import FUNCTIONS, SYSTEM, URL, read, work
from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver


async def main():
    async def turn(prompt, session):
        chunks = agent.astream(
            {"messages": [{"role": "user", "content": prompt}]},
            {"configurable": {"thread_id": session}},
            stream_mode="messages",
            durability="exit",
        )
        return "".join(
            [chunk.content async for chunk, _ in chunks if isinstance(chunk, AIMessageChunk)]
        )

    model = ChatOpenAI(model="small", base_url=URL, api_key="none")
    tools = [
        StructuredTool(
            name=function["name"],
            description=function["description"],
            args_schema=function["parameters"],
            coroutine=read,
        )
        for function in FUNCTIONS
    ]
    async with AsyncSqliteSaver.from_conn_string("store/sessions.db") as saver:
        agent = create_agent(model, tools, system_prompt=SYSTEM, checkpointer=saver)
        await work(turn)


asyncio.run(main())
