"""A task that needs two tools, under an agent framework.

pydantic-ai and LangChain take the report as a call to a third tool. SmolLM3 writes all the calls of its plan in one
turn, with guesses for the results that it lacks, so these two ask for one call a turn.

Run it with the framework's name and Weft's base URL. It prints the calls that were made and the result, as JSON.
"""

import json
import sys

from pydantic import BaseModel

QUESTION = "What is the temperature in Oslo now, and how many bikes are free there?"
INSTRUCTIONS = "Use the tools to find facts, and never guess. Give your report only once you have their results."
ONE_CALL_A_TURN = {"parallel_tool_calls": False}
calls = []


class Report(BaseModel):
    celsius: int
    free_bikes: int


def get_temperature(city: str) -> str:
    """Returns the temperature in a city now."""
    calls.append(["get_temperature", city])
    return "-7 degrees Celsius"


def count_free_bikes(city: str) -> str:
    """Returns how many rental bikes are free in a city now."""
    calls.append(["count_free_bikes", city])
    return "213 bikes"


TOOLS = [get_temperature, count_free_bikes]


def openai_agents(url):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("smol", openai.AsyncOpenAI(base_url=url, api_key="unused"))
    tools = [agents.function_tool(tool) for tool in TOOLS]
    agent = agents.Agent(name="Reporter", instructions=INSTRUCTIONS, model=model, tools=tools, output_type=Report)
    return agents.Runner.run_sync(agent, QUESTION).final_output


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("smol", provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=TOOLS, output_type=Report, model_settings=ONE_CALL_A_TURN)
    return agent.run_sync(QUESTION).output


def langchain(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="smol", base_url=url, api_key="unused", model_kwargs=ONE_CALL_A_TURN)
    agent = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS, response_format=Report)
    return agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["structured_response"]


if __name__ == "__main__":
    report = globals()[sys.argv[1]](sys.argv[2])
    print(json.dumps({"calls": calls, "report": report.model_dump()}))
