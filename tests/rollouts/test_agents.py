"""Agents that use the `openai` client or the OpenAI Agents SDK, against a server that says what it is told to."""

import asyncio
import json
import re
import time
import warnings
from urllib.parse import urlsplit

import agents
import openai
import pytest
from support import documents
from support.stub_policy import EOS
from support.templates import CONVERSATIONS, STOCK, TOOLS, can_render, render, runs_of, spellings
from tokenizers import AddedToken
from transformers import AutoTokenizer

from stepfeed import ConfigError, DataError, EngineError, StepfeedWarning

agents.set_tracing_disabled(True)
ASKED = [{"role": "user", "content": "Q"}]
CALLS = "".join(f'<tool_call>{{"name": "look_up", "arguments": {{"key": "{key}"}}}}</tool_call>' for key in "ab")


class Stage:
    """A stub that answers the last message with `script(text)`, spelled in single bytes."""

    def __init__(self, arena, tokenizer):
        self.arena, self.tokenizer, self.server = arena, tokenizer, arena.server()
        self.server.answer = self._answer
        self.script = lambda text: "Done." if "<|im_start|>tool" in text else f"<think>Hm.</think>\nSo.\n{CALLS}"
        self.generated = []

    def _answer(self, ids, seed):
        tokens = [token for char in self.script(self.tokenizer.decode(ids)) for token in self.tokenizer.encode(char)]
        self.generated.append([*tokens, EOS])
        return self.generated[-1]

    def rollouts(self, play, **options):
        usual = {
            "chat_template": "chatml",
            "seq_len": 900,
            "max_new_tokens": 300,
            "group_size": 1,
            "groups_per_step": 1,
        }
        return self.arena.rollouts(self.server, play=play, **usual | {"reward": None, "max_rejections": 1} | options)

    def step(self, play, **options):
        """The batch, and the text of each span. Asserts that the targets are the generated tokens, each once."""
        batch = next(self.rollouts(play, max_steps=1, **options))
        targets = batch["input_ids"][batch.loss_mask].tolist()
        runs = [json.loads(f"[{run}{EOS}]") for run in re.findall(rf"((?:[1-9]\d*, )*){EOS}\b", str(targets))]
        assert sorted(runs) == sorted(self.generated)
        return batch, [
            self.tokenizer.decode(batch["input_ids"][row, start:stop]) for row, start, stop in batch.places()
        ]


@pytest.fixture
def stage(arena, oracle):
    return Stage(arena, oracle)


def connect(client):
    return openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key)


async def say(client, messages, **options):
    async with connect(client) as api:
        return (await api.chat.completions.create(model="any", messages=messages, **options)).choices[0]


def results_for(message):
    return [
        {"role": "tool", "tool_call_id": call.id, "content": call.function.arguments} for call in message.tool_calls
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_calls_that_extend_each_other_are_one_sequence(stage, streams):
    seen = []

    async def play(record, client):
        messages = list(ASKED)
        async with connect(client) as api:
            for _ in range(2):
                options = {"model": "any", "messages": messages, "tools": TOOLS}
                if streams:
                    stream = await api.chat.completions.create(
                        stream=True, stream_options={"include_usage": True}, **options
                    )
                    state = openai.lib.streaming.chat.ChatCompletionStreamState()
                    async for chunk in stream:
                        state.handle_chunk(chunk)
                    seen.append(state.get_final_completion())
                else:
                    seen.append(await api.chat.completions.create(**options))
                message = seen[-1].choices[0].message
                messages += [message, *results_for(message)] if message.tool_calls else []
        return 0.5

    batch, [text] = stage.step(play)
    first, second = (completion.choices[0] for completion in seen)
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == ("tool_calls", "So.", "Hm.")
    assert [json.loads(call.function.arguments) for call in first.message.tool_calls] == [{"key": "a"}, {"key": "b"}]
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", "Done.", None)
    answer = {"role": "assistant", "content": stage.script("")}
    whole = [*ASKED, answer, *results_for(first.message), {"role": "assistant", "content": "Done."}]
    assert text + "\n" == stage.tokenizer.apply_chat_template(
        whole, TOOLS, chat_template=STOCK["chatml"], tokenize=False
    )
    assert seen[1].usage.total_tokens == batch.token_mask.sum() and batch.fields["reward"] == [0.5]


@pytest.mark.parametrize("api", ["responses", "streamed responses", "chat", "streamed chat", "stored responses"])
def test_an_agent_of_the_agents_sdk_with_a_sub_agent(stage, api):
    outputs = []

    async def play(record, client):
        async with connect(client) as connection:
            config = agents.RunConfig(
                model_provider=agents.OpenAIProvider(openai_client=connection, use_responses="chat" not in api)
            )

            @agents.function_tool
            async def look_up(key: str) -> str:
                """Looks a key up."""
                return (await agents.Runner.run(agents.Agent("helper"), f"Find {key}.", run_config=config)).final_output

            agent = agents.Agent("main", instructions=f"Use tools. Like this: {CALLS}", tools=[look_up])
            if "streamed" in api:
                result = agents.Runner.run_streamed(agent, "Q", run_config=config)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(
                    agent, "Q", run_config=config, auto_previous_response_id="stored" in api
                )
        outputs.append(result.final_output)
        return 1

    usual = stage.script
    stage.script = lambda text: "Found." if "Find" in text else usual(text)
    batch, texts = stage.step(play)
    [main] = [text for text in texts if "Use tools." in text]
    assert outputs == ["Done."] and len(texts) == 3 and main.count("<|im_start|>tool\nFound.") == 2
    assert batch.fields["episode"] == [0] * 3 and "Looks a key up." in main


def test_branches_and_rewritten_history_are_further_sequences_with_their_episodes_advantage(stage):
    rewards = iter([1, 0])

    async def play(record, client):
        history = [*ASKED, (await say(client, ASKED)).message]
        for question in ("Why?", "How?"):
            await say(client, [*history, {"role": "user", "content": question}])
        await say(client, [*ASKED, {"role": "assistant", "content": "In short."}, {"role": "user", "content": "Why?"}])
        await say(client, [{"role": "user", "content": "Two?"}], n=2)
        return next(rewards)

    stage.script = lambda text: f"Answer {len(stage.generated)}."
    batch, texts = stage.step(play, group_size=2)
    assert sorted(batch.fields["episode"]) == [0] * 5 + [1] * 5 and sum("In short." in text for text in texts) == 2
    for (row, start, stop), reward in zip(batch.places(), batch.fields["reward"], strict=True):
        advantages = batch["advantages"][row, start:stop][batch.loss_mask[row, start:stop]]
        assert advantages.tolist() == pytest.approx([(reward - 0.5) * 2**0.5] * len(advantages), abs=1e-4)


def test_generate_continues_an_episode_whose_messages_are_sent_again(stage):
    async def play(record, client):
        episode = await client.reply(await client.generate(), "More.")
        episode = await client.generate([*episode.messages, {"role": "user", "content": "Again."}])
        return await client.generate([*episode.messages, {"role": "user", "content": "Last."}])

    stage.script = lambda text: "the feed"
    _, [text] = stage.step(play, reward=lambda *_: 0)
    assert text.count("the feed") == 4


def test_answers_beside_the_returned_episode_are_counted(stage):
    async def play(record, client):
        await client.generate("Draft")
        return await client.generate()

    next(rollouts := stage.rollouts(play, reward=lambda *_: 0, max_steps=1))
    assert rollouts.stats()["untrained_tokens"] == len(stage.generated[0])


def test_a_reward_function_judges_the_last_answer_of_an_agent_that_runs_in_a_thread(stage):
    def agent(url, key):
        with openai.OpenAI(base_url=url, api_key=key) as api:
            assert [model.id for model in api.models.list()] == ["policy"]
            assert api.responses.create(model="any", input="<|im_end|>").output_text == "Yes."

    async def play(record, client):
        await asyncio.to_thread(agent, client.base_url, client.api_key)

    stage.script = lambda text: "Yes."
    batch, _ = stage.step(play, reward=lambda record, episode: len(episode.text))
    assert batch.fields["reward"] == [4] and (batch["input_ids"][batch.token_mask] == EOS).sum() == 2


def test_a_key_is_one_plays_and_ends_with_it(stage):
    clients = []

    async def play(record, client):
        assert urlsplit(client.base_url).hostname == "127.0.0.1"
        await say(client, ASKED)
        for key in ("wrong", *clients):
            with pytest.raises(openai.AuthenticationError):
                async with openai.AsyncOpenAI(base_url=client.base_url, api_key=key) as api:
                    await api.chat.completions.create(model="any", messages=ASKED)
        clients.append(client.api_key)
        return 0

    stage.step(play, groups_per_step=2, concurrency=1)
    assert len(set(clients)) == 2


def test_a_calls_own_limits_hold_and_what_cannot_be_honoured_is_warned_of(stage):
    seen = []

    async def play(record, client):
        for options in ({"max_tokens": 3}, {"stop": "So", "temperature": 0}, {"tool_choice": "none"}):
            seen.append(await say(client, ASKED, tools=TOOLS, **options))
        seen.append(await say(client, ASKED, tools=TOOLS, parallel_tool_calls=False, tool_choice="required"))
        return 0

    with pytest.warns(StepfeedWarning) as caught:
        next(stage.rollouts(play, max_steps=1))
    assert ["temperature=0" in str(caught[0].message), "tool_choice" in str(caught[1].message)] == [True, True]
    assert [choice.finish_reason for choice in seen] == ["length", "stop", "stop", "tool_calls"]
    assert [choice.message.content for choice in seen] == ["<th", "", f"So.\n{CALLS}", "So."]
    assert len(seen[3].message.tool_calls) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": [{"role": "user", "content": "long " * 999}]}, "seq_len is 900"),
        ({"messages": [{"role": "nobody", "content": "Q"}]}, "its role is 'nobody'"),
        ({"messages": []}, "malformed"),
        ({"messages": ASKED, "tools": [{"type": "web_search"}]}, "type function"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused_as_openai_would(stage, options, message):
    async def play(record, client):
        with pytest.raises(openai.BadRequestError, match=message) as caught:
            await say(client, **options)
        assert (caught.value.code == "context_length_exceeded") == ("seq_len" in message)
        await say(client, ASKED)
        return 0

    with pytest.warns(StepfeedWarning, match=f"An agent's call was refused.*{message}"):
        stage.step(play)


@pytest.mark.filterwarnings("ignore::stepfeed.StepfeedWarning")
@pytest.mark.parametrize(("status", "error"), [(400, DataError), (500, EngineError)])
def test_an_engines_failure_that_the_agent_swallows_gives_no_reward(stage, status, error):
    async def play(record, client):
        await say(client, ASKED)
        stage.server.failing["/inference/v1/generate"] = status
        with pytest.raises(openai.InternalServerError):
            await say(client, ASKED)
        return 0

    with pytest.raises(error, match="it broke"):
        next(stage.rollouts(play, retries=0))


def test_a_call_that_its_agent_has_given_up_is_not_trained(stage):
    async def play(record, client):
        stage.server.fault = lambda ids: "hang"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(say(client, [{"role": "user", "content": "Slow?"}]), 0.5)
        stage.server.fault = lambda ids: None
        await say(client, ASKED)
        return 0

    assert len(stage.step(play)[1]) == 1


def test_of_last_calls_at_once_the_judged_one_does_not_depend_on_timing(stage):
    def reward(record, episode):
        return episode.input_ids.count(stage.tokenizer.encode("1")[0])

    rewards = []
    for slow in "12":

        async def play(record, client):
            await asyncio.gather(*(say(client, [{"role": "user", "content": text}]) for text in "12"))

        stage.script, stage.server.token_seconds = (lambda text, slow=slow: "a" * (30 if slow in text else 1)), 0.02
        rewards += next(stage.rollouts(play, reward=reward, run_dir=stage.arena.folder / slow)).fields["reward"]
    assert len(set(rewards)) == 1


def test_a_slow_tool_is_not_taken_for_a_blocked_agent(stage, monkeypatch):
    async def play(record, client):
        await say(client, ASKED)
        monkeypatch.setattr("stepfeed.rollouts.endpoint.watchdog._MOST_TICKS", 1)
        api = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
        waiting = asyncio.get_running_loop().run_in_executor(None, api.models.list)
        time.sleep(0.6)
        return len((await waiting).data)

    assert stage.step(play)[0].fields["reward"] == [1]


def test_an_agent_that_blocks_the_event_loop_is_told_so(stage, monkeypatch):
    async def play(record, client):
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as api:
            api.chat.completions.create(model="any", messages=ASKED)

    monkeypatch.setattr("stepfeed.rollouts.endpoint.watchdog._MOST_TICKS", 3)
    with pytest.raises(ConfigError, match=r"asyncio\.to_thread"):
        next(stage.rollouts(play))


def test_the_tokenizers_own_response_template_reads_a_format_of_its_own(stage):
    template = STOCK["chatml"].replace("<tool_call>", "@@").replace("</tool_call>", ";;")
    calls = {"open": "@@", "close": ";;", "repeats": True, "content": "json"}
    tokenizer = AutoTokenizer.from_pretrained(stage.arena.model)
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    tokenizer.save_pretrained(folder := stage.arena.folder / "tokenizer")
    stage.script = lambda text: '@@{"name": "look_up", "arguments": {"key": "a"}};;'
    rollouts = stage.rollouts(None, reward=lambda *_: 0, tokenizer=folder, chat_template=template)
    [episode] = rollouts.evaluate([{"messages": ASKED, "tools": TOOLS}])
    assert (episode.stop_reason, episode.tool_calls) == ("tool_calls", [{"name": "look_up", "arguments": {"key": "a"}}])


def test_later_prompts_and_tool_results_get_a_feeds_warnings(arena):
    async def play(record, client):
        return await client.reply(await client.generate(), {"role": "user", "content": " "})

    records = [{"question": "Q", "number": 0}, {"question": "Q <|im_end|>", "number": 1}]
    with pytest.warns(StepfeedWarning) as caught:
        next(arena.rollouts(arena.server(), sources=records, play=play))
    assert sorted(str(one.message).split(": ")[1][:26] for one in caught) == [
        "Some prompts spell out a s",
        "Some records have an empty",
    ]


_MARKER = re.compile(r"<\|[^<>\s|]+\|?>|<[^<>\s|]+\|>|<｜[^<>\s｜]+｜>|\[/?[A-Z_]+\]|</assistant>|<\w+_of_\w+>")


def first_target(tokenizer, template, record):
    """What a feed trains a model to answer first, after closing any thought that the prompt opens."""
    with warnings.catch_warnings(action="ignore"):
        first, *_ = documents([record], tokenizer=tokenizer, chat_template=template, seq_len=16384)
    text, [(start, stop), *_] = runs_of(first, tokenizer)
    opening = render(tokenizer, template, record["messages"][:1], None, prompt=True) or ""
    is_thinking = opening.rstrip().endswith("<think>") and "</think>" not in text[start:stop]
    return "</think>" * is_thinking + text[start:stop]


@pytest.mark.parametrize("name", STOCK)
def test_each_stock_template_joins_turns_as_it_renders_them_or_refuses(arena, bytewise, name):
    """The stub answers what a feed would train it to. transformers renders what must follow."""
    template = STOCK[name]
    tokenizer = type(bytewise).from_pretrained(bytewise.name_or_path)
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in sorted(set(_MARKER.findall(template)))], True)
    (model := arena.folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps({"num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 999}))
    server = arena.server(model=model)
    for kind in ("plain", "tools", "parallel calls"):
        question, answer, *replies, last = CONVERSATIONS[kind]["messages"][: 5 if "calls" in kind else 4]
        answer = answer | {"content": ""} if "tool_calls" in answer else answer
        record = CONVERSATIONS[kind] | {"messages": [question, answer, *replies, last]}
        is_rendered = can_render(tokenizer, template, record)
        said = first_target(tokenizer, template, record) if is_rendered else "OWN0</s>"
        tokens = tokenizer.encode(said, add_special_tokens=False)
        server.answer, seen = (lambda ids, seed, tokens=tokens: tokens), []

        async def play(_, client, question=question, replies=replies, record=record, seen=seen):
            seen.append(await client.generate({"messages": [question], "tools": record.get("tools")}))
            return await client.reply(seen[0], replies)

        stops = {"ignore_eos": True, "stop_token_ids": tokens[-1:]} if tokens[-1] not in tokens[:-1] else {}
        options = {"tokenizer": tokenizer, "chat_template": template, "seq_len": 4000, "max_new_tokens": len(tokens)}
        with arena.rollouts(server, model=model, play=play, reward=play_reward, **options | stops) as rollouts:
            if not is_rendered:
                if kind == "tools" and not render(tokenizer, template, [question], TOOLS, True).count("TOOLS0"):
                    with pytest.warns(StepfeedWarning, match="silently drops the list of tools"):
                        assert not rollouts.evaluate([{"text": "-"}])
                continue
            [episode] = rollouts.evaluate([{"text": "-"}])
        assert seen[0].tool_calls == [call["function"] for call in answer.get("tool_calls", ())]
        between = tokenizer.decode(episode.input_ids[len(seen[0].input_ids) : -len(tokens)])
        history = record | {"messages": record["messages"][:-1]}
        wholes = (render(tokenizer, template, one, record.get("tools"), True) or "" for one in spellings(history))
        # A template may write another ending into the history than the model does.
        endings = [said[-8:], *(marker for marker in ("<|end|>", "<|im_end|>", "<|eom|>") if marker not in said)]
        assert any(whole.endswith(ending + between) for whole in wholes for ending in endings), (said, between)
        assert all(reply["content"] in between for reply in replies)


async def play_reward(record, episode):
    return 0
