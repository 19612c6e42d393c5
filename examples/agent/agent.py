"""An ordinary agent on the OpenAI Agents SDK. It knows nothing of stepfeed, and works with any compatible server."""

import hashlib

from agents import Agent, RunConfig, Runner, function_tool
from agents.models.openai_provider import OpenAIProvider

EXAMPLE = [  # without one, a model this small almost never calls the tool
    {"role": "user", "content": "Which locker has Tom?"},
    {"type": "function_call", "call_id": "1", "name": "locker", "arguments": '{"who": "Tom"}'},
    {"type": "function_call_output", "call_id": "1", "output": "42"},
    {"role": "assistant", "content": "Locker 42."},
]


def locker_of(who):
    """A number that only the tool can tell."""
    return str(int(hashlib.sha256(who.encode()).hexdigest(), 16) % 90 + 10)


@function_tool(strict_mode=False)
def locker(who: str) -> str:
    return locker_of(who)


AGENT = Agent("clerk", instructions="Look up the locker, then answer with its number.", tools=[locker])


async def ask(question, connection):
    """Run the agent with an `openai.AsyncOpenAI`, and return the SDK's result."""
    config = RunConfig(model_provider=OpenAIProvider(openai_client=connection), tracing_disabled=True)
    items = [*EXAMPLE, {"role": "user", "content": question}]
    return await Runner.run(AGENT, items, max_turns=2, run_config=config)
