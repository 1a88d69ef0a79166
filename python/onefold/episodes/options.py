"""What src/commands/options/episode_options.cpp tells the host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    tools: list[str]
    environment: str
    gym: str
    agent_command: str
    agent_folder: str
    agent_variables: list[str]
    tool_seconds: float
    agent_seconds: float
    most_tokens: int  # of a result or an observation
    keeps_environments: bool  # for the user's rewards
    model: str
