#!/usr/bin/env python3
"""Checks kvroute in front of a real vLLM pair: a prefiller and a decoder with the NixlConnector.

Start both with VLLM_SERVER_DEV_MODE=1, for /reset_prefix_cache. The pair must give the text that
the decoder gives alone, on all four APIs, streamed or not. With --kill and --start, whose {role} is
"prefill" or "decode", it must also serve again after each side has been killed.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
STORY = "The harbour office opens at nine, and sells tickets for the ferry to the island. " * 8
PREFILLER_HEADER = "x-kvroute-prefill-worker"
ALWAYS_SPLIT = "return { split = function() return true end }"


def call(url: str, body: Json | None = None) -> tuple[int, str | None, str]:
    """Returns the status, the prefiller that the reply names, and the body."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=600) as reply:
            return reply.status, reply.headers[PREFILLER_HEADER], reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, None, error.read().decode()


def bodies(model: str, question: str) -> Iterator[tuple[str, Json]]:
    prompt = STORY + question
    messages = [{"role": "user", "content": prompt}]
    base = {"model": model, "temperature": 0}
    yield "/v1/chat/completions", base | {"messages": messages, "max_tokens": 8}
    yield "/v1/completions", base | {"prompt": prompt + " The office", "max_tokens": 8}
    yield "/v1/responses", base | {"input": prompt, "max_output_tokens": 16}
    yield "/v1/messages", base | {"messages": messages, "max_tokens": 8}


def text_of(part: Json) -> str:
    """The words in a whole reply, or in one event of a stream."""
    if part.get("choices"):
        choice = part["choices"][0]
        message = choice.get("message") or choice.get("delta") or {}
        return str(choice.get("text") or message.get("content") or "")
    if part.get("type") == "response.output_text.delta":
        return str(part["delta"])
    if part.get("type") == "content_block_delta":
        return str(part["delta"]["text"])
    blocks = part["output"][0]["content"] if part.get("output") else part.get("content", [])
    return "".join(block["text"] for block in blocks)


def words(reply: str) -> str:
    events = re.findall(r"^data: (\{.*)$", reply, re.MULTILINE)
    return "".join(text_of(json.loads(part)) for part in events or [reply])


def wait_until(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 900
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}")
        time.sleep(0.5)


class Pair:
    def __init__(self, urls: dict[str, str], proxy: str, control: str) -> None:
        self.urls, self.proxy, self.control = urls, proxy, control
        self.model = json.loads(call(urls["decode"] + "/v1/models")[2])["data"][0]["id"]
        self.failures = 0

    def report(self, holds: bool, what: str) -> None:
        self.failures += not holds
        print("PASS" if holds else "FAIL", what, flush=True)

    def await_health(self, role: str, health: str) -> None:
        def holds() -> bool:
            workers = json.loads(call(self.control + "/workers")[2])
            return any(w["url"] == self.urls[role] and w["health"] == health for w in workers)

        wait_until(holds, f"the {role} worker to be {health}")

    def compare(self, path: str, body: Json, prefiller: str | None, when: str) -> None:
        """A warm decoder would pull nothing, so its cache is emptied before each call."""
        texts = []
        for base in (self.urls["decode"], self.proxy):
            call(self.urls["decode"] + "/reset_prefix_cache", {})
            status, named, reply = call(base + path, body)
            texts.append(words(reply) if status == 200 else f"{base} answered {status}: {reply}")
        is_right = texts[0] == texts[1] != "" and named == prefiller
        self.report(is_right, f"{path} {when}, prefilled by {named}: {texts}")

    def survive(self, role: str, kill: str, start: str) -> None:
        path, body = next(bodies(self.model, f"Who sells them to the {role} crew?"))
        subprocess.run(kill.replace("{role}", role), shell=True, check=True)
        if role == "prefill":
            self.compare(path, body, None, "with the prefiller dead")
        else:
            status = call(self.proxy + path, body)[0]
            self.report(status in (502, 503), f"with the decoder dead, the status is {status}")
        self.await_health(role, "down")
        subprocess.run(start.replace("{role}", role), shell=True, check=True)
        self.await_health(role, "up")
        self.compare(path, body, self.urls["prefill"], f"after the {role} worker's restart")


def check(pair: Pair, kill: str | None, start: str | None) -> None:
    for role in pair.urls:
        pair.await_health(role, "up")
    for stream in (False, True):
        for path, body in bodies(pair.model, "When does it open?"):
            when = "streamed" if stream else "whole"
            pair.compare(path, body | {"stream": stream}, pair.urls["prefill"], when)
    if kill and start:
        for role in pair.urls:
            pair.survive(role, kill, start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefiller", help="its URL")
    parser.add_argument("decoder", help="its URL")
    parser.add_argument("--kvroute", default="build/kvroute")
    parser.add_argument("--kill", metavar="COMMAND")
    parser.add_argument("--start", metavar="COMMAND", help="it must return at once")
    args = parser.parse_args()
    urls = {"prefill": args.prefiller, "decode": args.decoder}
    with tempfile.TemporaryDirectory() as policy, tempfile.NamedTemporaryFile("w") as log:
        Path(policy, "score.lua").write_text(ALWAYS_SPLIT)
        command = [args.kvroute, "serve", "--policies", policy]
        command += ["--listen", "127.0.0.1:0", "--proxy", "127.0.0.1:0"]
        command += [word for role in urls for word in ("--worker", f"{urls[role]},role={role}")]
        with subprocess.Popen(command, stderr=log) as router:
            try:

                def ports() -> list[str]:
                    return re.findall(r"(?:proxy|port) at (http\S+)", Path(log.name).read_text())

                wait_until(lambda: router.poll() or len(ports()) == 2, "kvroute's ports")
                if router.poll():
                    sys.exit(Path(log.name).read_text())
                pair = Pair(urls, *ports())
                check(pair, args.kill, args.start)
            finally:
                router.terminate()
    return int(pair.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
