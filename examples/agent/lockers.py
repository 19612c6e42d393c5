"""Trains the agent of agent.py to look a locker up, and to answer with its number.

python lockers.py FOLDER writes the prompts. The held-out ones are about other people.
"""

import json
import logging
import sys
from pathlib import Path

import agents
import openai
from agent import ask, locker_of

TRAIN = "Anna Ben Carla David Elena Frank Grace Henry Iris Jack Karen Leo Maria Nick Olga Paul Rosa Sam Tina Victor"
TRAIN += " Wendy Adam Bella Chris Diana Eric Fiona George Helen Ivan Julia Kevin Laura Mark Nina Oscar Peter Ruth"
TEST = "Alice Bruno Clara Daniel Emma Felix Gina Hugo Ingrid James Kate Lucas Mia Noah Owen Sofia"
QUESTIONS = ("Which locker has {}?", "Find the locker of {}.")

logging.getLogger("openai.agents").disabled = True  # it logs an error for each answer that is cut short


async def play(record, client):
    """The right lookup earns half the reward, and the right answer after it the other half."""
    async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as connection:
        try:
            result = await ask(record["question"], connection)
            items, answer = result.new_items, result.final_output
        except agents.AgentsException as error:  # an unknown tool, too many turns, or an answer that was cut short
            items, answer = error.run_data.new_items if error.run_data else [], ""
    number = locker_of(record["who"])
    if not any(item.type == "tool_call_output_item" and item.output == number for item in items):
        return 0.0
    return 1.0 if number in answer else 0.5


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, people in (("train", TRAIN), ("test", TEST)):
        records = [{"question": form.format(who), "who": who} for who in people.split() for form in QUESTIONS]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
