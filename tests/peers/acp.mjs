// Drives `qi acp` with the ACP SDK: cancels a prompt, and loads its session in a new process.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { Readable, Writable } from "node:stream";
import { client, ndJsonStream } from "@agentclientprotocol/sdk";

const [program, cwd] = process.argv.slice(2);

async function connected(onUpdate, work) {
  const child = spawn(program, ["acp"], { stdio: ["pipe", "pipe", "inherit"] });
  const stream = ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout));
  const ended = once(child, "exit");
  const result = await client({ name: "test" })
    .onNotification("session/update", ({ params }) => onUpdate(params.update))
    .connectWith(stream, async (agent) => {
      await agent.request("initialize", { protocolVersion: 1, clientCapabilities: {} });
      return work(agent);
    });
  child.stdin.end();
  await ended;
  return result;
}

const prompt = (agent, sessionId, text) =>
  agent.request("session/prompt", { sessionId, prompt: [{ type: "text", text }] });

let speaks;
const spoken = new Promise((resolve) => (speaks = resolve));
const first = await connected(
  (update) => update.sessionUpdate === "agent_message_chunk" && speaks(),
  async (agent) => {
    const { sessionId } = await agent.request("session/new", { cwd, mcpServers: [] });
    const answer = prompt(agent, sessionId, "Go");
    await spoken;
    await agent.notify("session/cancel", { sessionId });
    return { sessionId, ...(await answer) };
  },
);

const chunks = [];
const second = await connected(
  (update) => update.content?.text && chunks.push([update.sessionUpdate, update.content.text]),
  async (agent) => {
    await agent.request("session/load", { sessionId: first.sessionId, cwd, mcpServers: [] });
    return prompt(agent, first.sessionId, "On");
  },
);
console.log(JSON.stringify({ stops: [first.stopReason, second.stopReason], chunks }));
