import argparse
import sys
from collections import Counter

parser = argparse.ArgumentParser(description="Count the words on standard input.")
parser.add_argument("--top", type=int)
top = parser.parse_args().top
if top is not None and top < 1:
    parser.error("--top takes 1 or more")
for word, count in Counter(sys.stdin.read().split()).most_common(top):
    print(word, count)
