"""The clients of `serve` and `chat`, and of an agent's episode."""
