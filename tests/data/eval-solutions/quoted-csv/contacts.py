import csv
import io


def parse(text):
    return list(csv.DictReader(io.StringIO(text.lstrip("\r\n"))))
