#!/usr/bin/env python3
"""Record a real vLLM's KV events, together with the cache hits that it reports.

    tests/live/record.py http://127.0.0.1:8101 tcp://127.0.0.1:5557 tests/live/vllm.jsonl.gz

The engine must have no other client, --enable-prompt-tokens-details, VLLM_SERVER_DEV_MODE=1, and a
cache of about 2,500 tokens so that the chats evict each other. It needs pyzmq.

The first line describes the recording. Each later one is a request, with its `token_ids`, any
`cache_salt` and the engine's `cached_tokens`; or the `payload` of an event message, in base64.
"""

from __future__ import annotations

import argparse
import base64
import gzip
import json
import random
from collections.abc import Iterator
from typing import Any

import zmq
from check_fleet import WORDS, call, post

CHATS, REQUESTS, QUIET_MS = 12, 120, 400

Json = dict[str, Any]


def requests(rng: random.Random) -> Iterator[Json]:
    """Chats that share system prompts, and that grow, repeat, or have an earlier turn edited."""

    def say(role: str, least: int) -> Json:
        words = rng.choices(WORDS.split(), k=rng.randrange(least, 2 * least))
        return {"role": role, "content": " ".join(words)}

    systems = [say("system", 60) for _ in range(2)]
    chats = [[rng.choice(systems), say("user", 40)] for _ in range(CHATS)]
    for _ in range(REQUESTS):
        number = min(rng.randrange(CHATS), rng.randrange(CHATS))
        chat = chats[number]
        if len(chat) > 8 or rng.random() < 0.15:
            chat[rng.randrange(1, len(chat), 2) :] = [say("user", 40)]
        elif rng.random() < 0.8:
            chat += [say("assistant", 15), say("user", 15)]
        yield {"messages": chat} | ({"cache_salt": f"tenant-{number}"} if number % 4 == 1 else {})


def record(engine: str, events: zmq.Socket[bytes]) -> Iterator[Json]:
    def ask(body: Json) -> Iterator[Json]:
        fields = {"max_tokens": 12, "temperature": 0, "return_token_ids": True}
        reply = call(post(engine + "/v1/chat/completions", body | fields))
        details = reply["usage"]["prompt_tokens_details"] or {}
        yield {
            "token_ids": reply["prompt_token_ids"],
            "cached_tokens": details.get("cached_tokens", 0),
        } | {name: body[name] for name in body.keys() & {"cache_salt"}}
        while events.poll(QUIET_MS):
            yield {"payload": base64.b64encode(events.recv_multipart()[-1]).decode()}

    model = call(engine + "/v1/models")["data"][0]["id"]
    yield {"engine": "vLLM " + call(engine + "/version")["version"], "model": model}
    for number, body in enumerate(requests(random.Random(1))):
        if number in (0, REQUESTS * 2 // 3):
            if not call(post(engine + "/reset_prefix_cache", {}))["success"]:
                raise SystemExit(f"{engine} is busy, and did not reset its cache")
            yield from ask({"messages": [{"role": "user", "content": "Hi"}]})  # publishes the clear
        yield from ask(body)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", metavar="URL")
    parser.add_argument("events", metavar="ENDPOINT")
    parser.add_argument("output", metavar="FILE")
    args = parser.parse_args()
    with zmq.Context() as context, context.socket(zmq.SUB) as events:
        events.subscribe(b"")
        events.connect(args.events)
        lines = [json.dumps(line, separators=(",", ":")) for line in record(args.engine, events)]
    with gzip.open(args.output, "wt") as output:
        print(*lines, sep="\n", file=output)


if __name__ == "__main__":
    main()
