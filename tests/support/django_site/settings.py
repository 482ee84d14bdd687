"""A small Django project, which tests/runtime/test_django.py runs in processes of its own."""

import json
import os

from psycopg.conninfo import conninfo_to_dict

_address = conninfo_to_dict(os.environ["SHOP_DSN"])

SECRET_KEY = "only-for-tests"
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _address["dbname"],
        **{key.upper(): _address.get(key, "") for key in ("user", "password", "host", "port")},
        "TEST": {"NAME": f"shop_{os.urandom(6).hex()}"},
        **json.loads(os.environ.get("SHOP_DATABASE", "{}")),
    }
}
