"""Shows a link to a file outside docs/, which the site does not contain, as that file's path in the repository."""

import re

OUTSIDE_LINK_PATTERN = re.compile(r"\[([^\[\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_page_markdown(markdown, **context):
    return OUTSIDE_LINK_PATTERN.sub(format_path, markdown)


def format_path(match):
    text, path = match.groups()
    return text if path in text else f"{text} (`{path}`)"
