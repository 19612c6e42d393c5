"""An ordinary agent on the OpenAI Agents SDK. It knows nothing of stepfeed, and works with any compatible server."""

import hashlib

from agents import Agent, RunConfig, Runner, function_tool
from agents.models.openai_provider import OpenAIProvider

INSTRUCTIONS = """Look up the locker, then answer with its number.
For Tom, write: <tool_call>{"name": "locker", "arguments": {"who": "Tom"}}</tool_call>"""


def locker_of(who):
    """A number that only the tool can tell."""
    return str(int(hashlib.sha256(who.encode()).hexdigest(), 16) % 90 + 10)


@function_tool(strict_mode=False)
def locker(who: str) -> str:
    return locker_of(who)


AGENT = Agent("clerk", instructions=INSTRUCTIONS, tools=[locker])


async def ask(question, connection):
    """Run the agent with an `openai.AsyncOpenAI`, and return the SDK's result."""
    config = RunConfig(model_provider=OpenAIProvider(openai_client=connection), tracing_disabled=True)
    return await Runner.run(AGENT, question, max_turns=2, run_config=config)
