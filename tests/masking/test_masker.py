"""What a `Masker` takes for a key, and what it leaves alone."""

import base64
import json
import random
import textwrap
from urllib.parse import quote

import pytest

from qi_core.masking import Masker

BODY = textwrap.wrap(base64.b64encode(random.Random(1).randbytes(440)).decode(), 64)
PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *BODY, "-----END PRIVATE KEY-----"])
KEYS = [
    PEM,
    "correct horse battery staple",
    "qzjxkwpfmvbtrlsd",
    "mysupersecret",
    "QwErTyUiOp",
    "/k3J9xT2+vB7/qLm0Zr8Yw==",
    "$2b$12$R9h/cIPz0gi.URNNX3kh2OPST9/PgBkqquzi.Ss7KIUgO2t0jWMUW",
    "~pa\"ss'wo\\rd&1 #x",
    "пароль-от-всего-на-свете",
    "first\nsecond\nthird\nfourth",
]


def knowing(**variables):
    masker = Masker()
    masker.learn(variables)
    return masker


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_key_of_any_shape_is_masked_as_programs_print_it(key):
    mask = knowing(DEPLOY_KEY=key).mask
    marks = "\n".join("[redacted]" for _ in key.split("\n"))
    assert mask(f"<{key}>") == f"<{marks}>"
    assert mask(key.replace("\n", "\r\n")) == marks.replace("\n", "\r\n")
    assert mask(json.dumps(key)) == mask(json.dumps(key, ensure_ascii=False)) == '"[redacted]"'
    assert mask(repr(key))[1:-1] == "[redacted]"
    assert "\n" in key or mask(quote(key, safe="")) == "[redacted]"


@pytest.mark.parametrize("key", [key for key in KEYS[1:-1] if len(key) > 12])
def test_key_that_was_cut_is_masked(key):
    mask = knowing(DEPLOY_KEY=key).mask
    for length in range(12, len(key)):
        assert mask(f"={key[:length]}…") == "=[redacted]…"
        assert mask(f"…{key[-length:]};") == "…[redacted];"


def test_lines_of_a_pem_block_are_masked_apart_from_it():
    mask = knowing(TLS_KEY=PEM).mask
    assert {mask(f"key.pem:3:  {line}") for line in BODY} == {"key.pem:3:  [redacted]"}
    assert mask(PEM[:50]) == "[redacted]\n[redacted]"


def test_code_that_shares_words_with_a_key_stays_readable():
    account = {"type": "service_account", "private_key": PEM, "scope": "development settings"}
    masker = knowing(
        TLS_KEY=PEM,
        GOOGLE_CREDENTIALS=json.dumps(account, indent=16),
        SESSION_SECRET="authentication-for-development-builds",
        DB_PASSWORD="postgres",
        ADMIN_PASSWORD="sunshine",
        SORT_KEY="customer_name",
        INDEX_KEY="organization",
        LOCAL_API_KEY="your-api-key-here",
        OTHER_API_KEY="<your_openai_api_key>",
        SSH_KEY="~/.ssh/id_ed25519",
        SIGNING_KEY="/run/secrets/signing_key",
        CI_TOKEN="${GITHUB_TOKEN}",
    )
    code = """
    def authentication(organization, customer_name, kind="service_account"):
                        assert pem.startswith("-----BEGIN PRIVATE KEY-----")
                        # For development-server: postgres, sunshine, your-api-key-here.
                        return "~/.ssh/id_ed25519", "/run/secrets/signing_key", "${GITHUB_TOKEN}"
-----END PRIVATE KEY-----
    <your_openai_api_key>
    """
    assert masker.mask(code) == code
    assert masker.mask("ADMIN_PASSWORD=sunshine") == "ADMIN_PASSWORD=[redacted]"


def test_keys_are_found_in_urls_headers_and_arguments():
    masker = Masker()
    arguments = ["--token", "tok-1111aaaa", "-H", "Authorization: Bearer tok-2222bbbb"]
    masker.learn({"url": "postgresql://app:s3cr%40t-99@db/app", "server": {"args": arguments}})
    text = "tok-1111aaaa Bearer tok-2222bbbb s3cr@t-99"
    assert masker.mask(text) == "[redacted] Bearer [redacted] [redacted]"


def test_unknown_keys_are_masked_by_shape_only_on_request():
    text = f"ghp_{'a1' * 18} sk-learn-is-a-library-for-python"
    assert Masker().mask(text) == text
    assert Masker(shapes=True).mask(text) == "[redacted] sk-learn-is-a-library-for-python"


def test_env_file_past_the_limit_gets_a_warning_and_its_other_keys_are_masked(project, caplog):
    (project / ".env").write_text(f"HUGE_KEY={'a1' * 150_000}\nPAY_KEY=tok-1111aaaa\n")
    (masker := Masker()).watch(project)
    assert masker.mask("tok-1111aaaa") == "[redacted]"
    assert "over 200,000 characters of keys" in caplog.text


def test_masking_does_not_confirm_a_guess_at_what_follows_a_vendors_prefix():
    mask = Masker([key := "sk-ant-api03-Hq72LxPz09VbN4mTe1KcW8"]).mask
    assert {mask(key[:length]) for length in range(14, len(key))} == {"[redacted]"}
    assert mask(key) == mask("sk-ant-api03-Hq7") == mask("sk-ant-api03-Xy1") == "[redacted]"
    for harmless in ("ant-api03-Hq7", 'key.startswith("sk-ant-api03-")'):
        assert mask(harmless) == harmless


def test_values_that_are_identifiers_patterns_or_samples_leave_code_alone():
    masker = knowing(
        COOKIE_KEY="access_token",
        DB_PASSWORD="shop_backend",
        ENCRYPTION_KEY="0123456789abcdef" * 2,
        SESSION_SECRET="0" * 32,
        CACHE_URL="redis://:1@cache",
        FIRST_PASSWORD="changethis",
        GITHUB_TOKEN="ghp_" + "x" * 36,
        GOOGLE_SECRET="your-google-client-secret",
        SECRET_NAME_PREFIX="a8Fk20dKq91LmZx7",
        TOKEN_LIMIT="100000",
    )
    code = f"""
    from shop_backend import refresh_access_token, access_token  # shop_backend/m.py
    HEX, NULL, IMAGE = "0123456789abcdef", "{"0" * 40}", "node:1@sha256"
    changethis ghp_{"x" * 36} your-google-client-secret a8Fk20dKq91LmZx7 100000
    """
    assert masker.mask(code) == code
    for shown in ("DB_PASSWORD=shop_backend", "shop_backend", "0123456789abcdef" * 2):
        assert masker.mask(shown).removeprefix("DB_PASSWORD=") == "[redacted]"


@pytest.mark.parametrize(
    "line",
    [
        "JWT_SECRET_PROD={}",
        "STRIPE_KEY_LIVE={}",
        "SECRETKEY={}",
        "REMOTE=https://{}@example.com/app.git",
        'DATABASE="Server=db;Password={};Pooling=true"',
        "TLS_KEY=-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----",
    ],
)
def test_keys_are_found_under_other_names_inside_values_and_in_hidden_folders(project, line):
    (project / ".devcontainer").mkdir()
    (project / ".devcontainer/.env").write_text(line.format(key := "a8Fk20dKq91LmZx7Tb55"))
    (masker := Masker()).watch(project)
    masker.refresh()
    assert masker.mask(key) == "[redacted]"
