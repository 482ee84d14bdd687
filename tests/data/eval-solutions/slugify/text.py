import re
import unicodedata


def slugify(title):
    plain = "".join(c for c in unicodedata.normalize("NFD", title) if not unicodedata.combining(c))
    return "-".join(re.findall("[a-z0-9]+", plain.lower()))
