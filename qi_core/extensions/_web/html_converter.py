"""A program that converts the HTML on standard input to Markdown. Its argument is the page's URL.

It runs in a process of its own, since a hostile page can make any parser use more time and memory
than the host has.
"""

import sys

if __name__ == "__main__":
    from html_to_markdown import ConversionOptions, convert

    options = ConversionOptions(
        base_url=sys.argv[1],
        extract_metadata=False,
        compact_tables=True,
        inline_data_media="alt_text_only",
        exclude_selectors=["svg"],
    )
    markdown = convert(sys.stdin.buffer.read().decode(), options).content or ""
    sys.stdout.buffer.write(markdown.encode())
