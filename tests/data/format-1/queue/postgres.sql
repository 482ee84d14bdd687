CREATE TABLE qi_blobs (
    namespace text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    data bytea NOT NULL
);
CREATE TABLE qi_entries (
    session bigint NOT NULL,
    number integer NOT NULL,
    entry text NOT NULL,
    trigrams smallint[]
);
CREATE TABLE qi_leases (
    namespace text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL,
    expires timestamp with time zone NOT NULL
);
CREATE TABLE qi_schema (
    version integer NOT NULL
);
CREATE TABLE qi_sessions (
    key bigint NOT NULL,
    namespace text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    header text NOT NULL,
    summary text NOT NULL,
    revision integer NOT NULL,
    updated bigint NOT NULL,
    project text NOT NULL COLLATE pg_catalog."C",
    owner text NOT NULL COLLATE pg_catalog."C",
    trashed boolean NOT NULL
);
ALTER TABLE qi_sessions ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME qi_sessions_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 0, '{"type":"model_change","provider":"test","model_id":"scripted","ts":"2026-12-30T09:07:34+00:00","id":"8d3afca7b44e","parentId":null}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 1, '{"type":"message","role":"user","content":"q1","agent_id":"qi","qi_core":{"output":{"type":"object"},"wait_for_subagents":true,"job":"ended"},"ts":"2026-12-30T09:07:34+00:00","id":"49422f59201a","parentId":"8d3afca7b44e"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 2, '{"type":"qi_core.facts","facts":{"output format":"A program reads your final answer, and checks it against this schema:\n{\"type\":\"object\"}\nUse any tools that you need first. Then reply with nothing but your answer as JSON."},"ts":"2026-12-30T09:07:34+00:00","id":"7847fc896a20","parentId":"49422f59201a"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 3, '{"type":"message","role":"assistant","content":"{\"n\": 1}","agent_id":"qi","qi_core":{"model":"test/scripted","finish_reason":"stop","estimate":75,"elapsed":0.005,"usage":{"prompt_tokens":7},"interrupted":false},"usage":{"turns":1,"llm_calls":1,"context_tokens":7,"prompt_tokens":7,"total_tokens":7},"ts":"2026-12-30T09:07:34+00:00","id":"cca7d907eb30","parentId":"7847fc896a20"}', '{16172,10445,12942,29486,13488,13885}');
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 4, '{"type":"qi_core.job_end","status":"completed","text":"{\"n\": 1}","output":{"n":1},"notices":[],"used":{"turns":1,"steps":1,"llm_calls":1,"tools":0,"tool_failures":0,"prompt_tokens":7,"completion_tokens":0,"total_tokens":7,"cache_read_tokens":0,"cache_write_tokens":0,"reasoning_tokens":0,"context_tokens":7,"cost":null,"cache_saving":null},"qi_core":{"job":"ended"},"ts":"2026-12-30T09:07:34+00:00","id":"93999f55e862","parentId":"cca7d907eb30"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 5, '{"type":"message","role":"user","content":"q2","agent_id":"qi","qi_core":{"wait_for_subagents":true,"job":"failed"},"ts":"2026-12-30T09:07:34+00:00","id":"8df9e96dbd8a","parentId":"93999f55e862"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 6, '{"type":"qi_core.facts","facts":{"output format":""},"ts":"2026-12-30T09:07:34+00:00","id":"68b2e49782cc","parentId":"8df9e96dbd8a"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (1, 7, '{"type":"qi_core.job_end","status":"failed","error":"AuthenticationFailed","message":"No key.","qi_core":{"job":"failed"},"ts":"2026-12-30T09:07:34+00:00","id":"cbbe25210d25","parentId":"68b2e49782cc"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (2, 0, '{"type":"qi_core.steer","job":"waiting","text":"and this","ts":"2026-12-30T09:07:34+00:00","id":"e2c0a557c1aa"}', NULL);
INSERT INTO qi_entries (session, number, entry, trigrams) VALUES (2, 1, '{"type":"qi_core.abort","job":"aborted","ts":"2026-12-30T09:07:34+00:00","id":"b976d06d4f84"}', NULL);
INSERT INTO qi_schema (version) VALUES (1);
INSERT INTO qi_sessions (key, namespace, id, header, summary, revision, updated, project, owner, trashed) OVERRIDING SYSTEM VALUE VALUES (1, 'default', 'queued', '{"type":"session","version":2,"id":"queued","title":"","created_at":"2026-12-30T09:07:34+00:00","cwd":"/project","qi_core":{"format":1,"nonce":"ce9031209141"}}', '{"first_prompt":"q1","messages":3,"turns":2,"tools":0,"total_tokens":7,"cost":null,"model":"test/scripted","time":"2026-12-30T09:07:34+00:00"}', 8, 1798621654568158, '4459d5255f8eede93d8ba0bcf06d7146', '', false);
INSERT INTO qi_sessions (key, namespace, id, header, summary, revision, updated, project, owner, trashed) OVERRIDING SYSTEM VALUE VALUES (2, 'default', '0e71635d61fc', '{"type":"session","version":2,"id":"0e71635d61fc","title":"","created_at":"2026-12-30T09:07:34+00:00","cwd":"/project","qi_core":{"format":1,"nonce":"1dd1132583d7","key":"inbox"},"owner":"queued"}', '{}', 2, 1798621654750281, '4459d5255f8eede93d8ba0bcf06d7146', '2c0a83f10ab5ec53eb77b5aafdcaf5b8', false);
SELECT pg_catalog.setval('qi_sessions_key_seq', 3, true);
ALTER TABLE ONLY qi_blobs
    ADD CONSTRAINT qi_blobs_pkey PRIMARY KEY (namespace, id, digest);
ALTER TABLE ONLY qi_entries
    ADD CONSTRAINT qi_entries_pkey PRIMARY KEY (session, number);
ALTER TABLE ONLY qi_leases
    ADD CONSTRAINT qi_leases_pkey PRIMARY KEY (namespace, id);
ALTER TABLE ONLY qi_sessions
    ADD CONSTRAINT qi_sessions_namespace_id_key UNIQUE (namespace, id);
ALTER TABLE ONLY qi_sessions
    ADD CONSTRAINT qi_sessions_pkey PRIMARY KEY (key);
CREATE INDEX qi_search ON qi_entries USING gin (trigrams) WHERE (trigrams IS NOT NULL);
CREATE INDEX qi_sessions_by_project ON qi_sessions USING btree (namespace, owner, project, updated, id);
CREATE INDEX qi_sessions_by_time ON qi_sessions USING btree (namespace, owner, updated, id);
ALTER TABLE ONLY qi_entries
    ADD CONSTRAINT qi_entries_session_fkey FOREIGN KEY (session) REFERENCES qi_sessions(key) ON DELETE CASCADE;
