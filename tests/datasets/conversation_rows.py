"""Rows with conversations, and the messages that they should give."""

import json

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def turn(role, *content, **more):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": role, "content": parts, **more}


def llava(*texts):
    return [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
