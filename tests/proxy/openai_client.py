"""Uses the proxy at the URL given through OpenAI's own client, and prints what that made of it."""

import json
import sys

import openai

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="key", max_retries=0)
model = client.models.list().data[0].id


def chat() -> object:
    raw = client.chat.completions.with_raw_response.create(
        model=model, messages=[{"role": "user", "content": "Hi"}], max_tokens=3
    )
    return [raw.parse().choices[0].message.content, raw.headers["x-kvroute-worker"]]


def streamed_chat() -> object:
    stream = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": "Hi"}], max_tokens=3, stream=True
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def completion() -> object:
    return client.completions.create(model=model, prompt="Hi", max_tokens=3).choices[0].text


def streamed_completion() -> object:
    stream = client.completions.create(model=model, prompt="Hi", max_tokens=3, stream=True)
    return "".join(chunk.choices[0].text for chunk in stream)


def response() -> object:
    return client.responses.create(model=model, input="Hi", max_output_tokens=3).output_text


def streamed_response() -> object:
    stream = client.responses.create(model=model, input="Hi", max_output_tokens=3, stream=True)
    return "".join(event.delta for event in stream if event.type == "response.output_text.delta")


def unknown_model() -> object:
    try:
        return client.completions.create(model="none", prompt="Hi").id
    except openai.NotFoundError as error:
        return error.code


print(json.dumps({name: globals()[name]() for name in sys.argv[2:]}))
