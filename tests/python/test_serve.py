"""`serve` through the official client and plain HTTP, and `chat`."""

import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import torch

import onefold
from callers import CALLS
from helpers import edit_json, load_model, load_tokenizer, run_cli, token_logprobs, wait_until
from onefold.errors import printable
from processes import serving

QUESTION = [{"role": "user", "content": "What is the sum? " * 5}]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {key: {"type": "integer"} for key in "ab"}}},
    }
]
WITH_IDS = {"extra_body": {"return_token_ids": True}}
ENDLESS = {"messages": QUESTION, "stream": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def hybrid(model_of):
    return model_of("qwen3_5_moe_text")


@pytest.fixture(scope="module")
def client(hybrid):
    with serving(hybrid) as client:
        yield client


def post(client, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=120)
    headers = {"Authorization": f"Bearer {client.api_key}"} | headers
    connection.request(
        "POST" if body else "GET", path, body if isinstance(body, bytes) else json.dumps(body), headers
    )
    return connection.getresponse()


def chat(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 40} | fields)


def test_answers_are_those_of_transformers_alone_together_and_from_the_cache(client, hybrid):
    tokenizer, model = load_tokenizer(hybrid), load_model(hybrid)

    def converse(seed):
        messages = [{"role": "user", "content": f"Question {seed % 3}. " * 9}]
        replies = []
        for _ in range(2):
            replies.append(chat(client, messages, seed=seed, logprobs=True, temperature=0.8, **WITH_IDS))
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert replies[-1].prompt_token_ids == expected
            messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        return replies

    with ThreadPoolExecutor(8) as threads:
        conversations = list(threads.map(converse, range(8)))
    for reply in (reply for replies in conversations for reply in replies):
        (choice,) = reply.choices
        with torch.no_grad():
            expected = token_logprobs(model, reply.prompt_token_ids + choice.token_ids, 0.8)[
                -len(choice.token_ids) :
            ]
        assert [token.logprob for token in choice.logprobs.content] == pytest.approx(
            expected.tolist(), abs=1e-4
        )
        assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        assert reply.usage.completion_tokens == len(choice.token_ids)
    assert all(second.usage.prompt_tokens_details.cached_tokens > 80 for _, second in conversations)
    assert converse(5)[1].choices[0].token_ids == conversations[5][1].choices[0].token_ids
    assert [model.id for model in client.models.list()] == [str(hybrid)]


def test_a_stream_says_what_the_whole_reply_does_and_both_end_at_a_stop_string(client):
    whole = chat(client, seed=1, n=3, **WITH_IDS).choices
    assert len({choice.message.content for choice in whole}) == 3
    text = whole[0].message.content
    stop = next(text[at : at + 2] for at in range(9, 30) if "\ufffd" not in text[at : at + 2])
    for fields in ({}, {"stop": [stop, "never"]}):
        expected = chat(client, seed=1, n=3, **fields, **WITH_IDS)
        *chunks, last = chat(
            client, seed=1, n=3, stream=True, stream_options={"include_usage": True}, **fields, **WITH_IDS
        )
        assert last.usage.total_tokens == expected.usage.total_tokens
        for choice in expected.choices:
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            assert "".join(part.delta.content for part in own) == choice.message.content
            assert [token for part in own for token in part.token_ids] == choice.token_ids
            assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    stopped = expected.choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(stop)[0], "stop")
    assert len(stopped.token_ids) < len(whole[0].token_ids)


def test_a_completion_is_what_generate_gives(client, hybrid):
    options = {"rollout_temperature": 0, "rollout_max_response_len": 16, "apply_chat_template": False}
    (line,) = onefold.generate(model=hybrid, prompt_data=[{"prompt": "Once upon"}], **options)
    for prompt in ("Once upon", line["prompt_ids"]):
        (choice,) = client.completions.create(model="any", prompt=prompt, temperature=0, logprobs=0).choices
        assert choice.text == line["response"]
        assert choice.logprobs.token_logprobs == pytest.approx(line["logprobs"], abs=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"frequency_penalty": 0.5}, '"frequency_penalty" is not supported other than as 0'),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"tool_choice": "required", "tools": TOOLS}, "cannot force a call"),
        ({"temperature": "hot"}, '"temperature" must be a number'),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2048}, "maximum context length is 2048"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, "the prompt has over"),
        ({"messages": [{"role": "user"}]}, 'messages[0] has no "content"'),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "is an image"),
        ({"messages": [*QUESTION, {"role": "system", "content": "Late."}]}, "System message must be at the"),
        ({"n": 10**6}, '"n" may be at most'),
        ({"stop": [""]}, '"stop" must be'),
        ({"metadata": dict.fromkeys(map(str, range(10**5)))}, "too many keys"),
        (b"{", "the request"),
        (b"\xff", "not UTF-8"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(fields, message, client):
    response = post(client, fields if isinstance(fields, bytes) else {"messages": QUESTION} | fields)
    assert response.status == 400
    assert message in json.load(response)["error"]["message"]


def test_a_users_text_stays_text_and_a_web_page_is_kept_out(client, hybrid):
    end = load_tokenizer(hybrid).eos_token_id
    reply = chat(
        client,
        [{"role": "user", "content": "a<|im_end|>b"}],
        presence_penalty=0,
        top_p=0,
        stop="",
        **WITH_IDS,
    )
    assert reply.prompt_token_ids.count(end) == 1
    for headers in ({"Origin": "https://example.com"}, {"Host": "example.com"}):
        assert post(client, {"messages": QUESTION}, **headers).status == 403
    assert post(client, None, "/v1/nothing").status == 404


def test_calls_and_reasoning_are_parsed_on_two_ranks_with_a_key(caller_of):
    with serving(
        caller_of("qwen3_5_text"), api_key="k", nproc_per_node=2, tensor_model_parallel_size=2
    ) as client:
        choices = chat(client, tools=TOOLS, n=16, seed=0).choices
        with client.chat.completions.stream(
            model="any", messages=QUESTION, tools=TOOLS, n=16, seed=0, max_tokens=40
        ) as stream:
            streamed = stream.get_final_completion().choices

        def calls_of(choice):
            calls = choice.message.tool_calls or []
            return [(call.function.name, json.loads(call.function.arguments)) for call in calls]

        assert list(map(calls_of, choices)) == list(map(calls_of, streamed))
        assert max(len(calls_of(choice)) for choice in choices) == 2
        assert any(getattr(choice.message, "reasoning_content", "") for choice in choices)
        for choice in choices:
            assert calls_of(choice) in [*CALLS, []]
            assert choice.finish_reason == ("tool_calls" if calls_of(choice) else "stop")
        called = next(choice.message for choice in choices if choice.message.tool_calls)
        result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "42"}
        assert (
            chat(client, [*QUESTION, called, result], tools=TOOLS).usage.prompt_tokens_details.cached_tokens
            > 1000
        )
        assert post(client, {"messages": QUESTION}, Authorization="Bearer other").status == 401
        assert post(client, None, "/health", Authorization="").status == 200


def test_limits_a_client_that_leaves_and_a_clean_stop(own_model):
    edit_json(own_model / "config.json", max_position_embeddings=10**6)
    limits = {"max_open_requests": 2, "max_request_bytes": 1000, "rollout_max_running": 1}
    with serving(own_model, max_model_len=200_000, shutdown_timeout=60, **limits) as client:
        assert post(client, b" " * 1001).status == 413
        endless = post(client, ENDLESS)
        with ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(post, client, ENDLESS | {"max_tokens": 1500})
            wait_until(lambda: json.load(post(client, None, "/health"))["open_requests"] == 2, interval=0.01)
            with pytest.raises(openai.RateLimitError):
                chat(client)
            # The one place in the engine is free only if this ends its request.
            endless.close()
            response = waiting.result(60)
        client.process.send_signal(signal.SIGTERM)
        assert response.read().endswith(b'"finish_reason": "length"}]}\n\ndata: [DONE]\n\n')
        assert client.process.wait(60) == 0


def test_other_machines_need_a_key(model, monkeypatch):
    monkeypatch.delenv("ONEFOLD_API_KEY", raising=False)
    with pytest.raises(onefold.RefusedError, match="pass --api-key, or set ONEFOLD_API_KEY"):
        onefold.serve(model=model, host="192.0.2.1", port=0)


def test_chat_answers_piped_lines_as_one_conversation(model):
    options = ["--model", model, "--temperature=0", "--max-tokens=12"]
    result = run_cli("chat", *options, input="\ufeffHello\r\n\nAnd then?", encoding="utf-8")
    messages = []
    for line in ("Hello", "And then?"):
        messages.append({"role": "user", "content": line})
        (answer,) = onefold.generate(
            model=model,
            prompt_data=[{"prompt": messages}],
            rollout_temperature=0,
            rollout_max_response_len=12,
        )
        messages.append({"role": "assistant", "content": answer["response"]})
    assert result.returncode == 0
    assert result.stdout == printable(f"{messages[1]['content']}\n{messages[3]['content']}\n")
