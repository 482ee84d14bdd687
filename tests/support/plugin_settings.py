"""The settings that the tests of four plugins cover, so that the table of settings can skip them.

Where a setting is listed with a value, that value must change what the plugin does.
"""

AUDIT_SETTINGS = {
    "audit.enabled": False,
    "audit.dir": "elsewhere",
    "audit.pii": "full",
    "audit.retentionDays": 0,
    "audit.maxFileBytes": 1,
    "audit.maxQueueSize": 1,
}
TRACING_SETTINGS = {
    "otel.enabled": False,
    "otel.endpoint": "URL/other",
    "otel.headers": {"x-key": "1"},
    "otel.recordIo": True,
    "langfuse.enabled": False,
    "langfuse.publicKey": "other",
    "langfuse.secretKey": "other",
    "langfuse.baseUrl": "URL/other",
    "langfuse.recordIo": True,
    "langfuse.sampleRate": 0,
    "langfuse.environment": "prod",
    "langfuse.release": "1.0",
}
TRACING_BATCH_SETTINGS = {"langfuse.flushAt": 1, "langfuse.flushIntervalSeconds": 0.01}
TRACING_KEYS = [*TRACING_SETTINGS, *TRACING_BATCH_SETTINGS, "langfuse.timeoutSeconds"]
GITLAB_KEYS = [
    "gitlabKb.enabled",
    "gitlabKb.url",
    "gitlabKb.token",
    "gitlabKb.project",
    "gitlabKb.prefix",
    "gitlabKb.timeoutMs",
]
INFRA_KEYS = [
    "infra.enabled",
    "infra.baseUrl",
    "infra.token",
    "infra.clientId",
    "infra.sync",
    "infra.timeoutMs",
    "infra.userId",
    "infra.userGroups",
]
