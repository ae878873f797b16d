"""Sends chats to a proxy through OpenAI's own client, and prints what that made of each.

Usage: cookbook_client.py URL in_turn|at_once JSON_FILE
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none", max_retries=0)


def chat(call: dict[str, Any]) -> dict[str, object]:
    """All of `call` but its `key` and `text` is passed to the client."""
    caller = client.with_options(api_key=call.pop("key", "none"))
    messages = [{"role": "user", "content": call.pop("text", "Hi")}]
    arguments: dict[str, Any] = {"model": "m", "messages": messages, "max_tokens": 2} | call
    try:
        raw = caller.chat.completions.with_raw_response.create(**arguments)
    except openai.APIStatusError as error:
        return {
            "status": error.status_code,
            "error": type(error).__name__,
            "retry_after": error.response.headers.get("retry-after"),
        }
    reply = raw.parse()
    return {
        "status": raw.status_code,
        "model": reply.model,
        "worker": raw.headers["x-kvroute-worker"],
        "prefill_worker": raw.headers.get("x-kvroute-prefill-worker"),
        "cached_tokens": reply.usage.prompt_tokens_details.cached_tokens,
    }


calls = json.loads(Path(sys.argv[3]).read_text())
with ThreadPoolExecutor(len(calls) if sys.argv[2] == "at_once" else 1) as pool:
    print(json.dumps(list(pool.map(chat, calls))))
