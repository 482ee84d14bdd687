// Drives `qi exec` with the real Codex SDK, and prints what it saw.
import { Codex } from "@openai/codex-sdk";

const [program, baseUrl, folder, image] = process.argv.slice(2);
const codex = new Codex({ codexPathOverride: program, baseUrl, apiKey: "sk-test-0123456789" });
const options = {
  model: "small",
  workingDirectory: folder,
  skipGitRepoCheck: true,
  sandboxMode: "workspace-write",
  networkAccessEnabled: false,
  webSearchMode: "disabled",
  approvalPolicy: "never",
  modelReasoningEffort: "high",
};

const thread = codex.startThread({ ...options, threadSource: "test" });
const streamed = [];
for await (const event of (await thread.runStreamed("Make a file")).events) streamed.push(event);

const resumed = codex.resumeThread(thread.id, options);
const input = [{ type: "text", text: "Count" }, { type: "local_image", path: image }];
const outputSchema = { type: "object", properties: { n: { type: "integer" } }, required: ["n"] };
const typed = await resumed.run(input, { outputSchema });

const failure = await resumed.run("Fail").catch((error) => error.message);
console.log(JSON.stringify({ streamed, ids: [thread.id, resumed.id], typed, failure }));
