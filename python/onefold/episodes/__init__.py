"""Users' tools, environments and agents, each episode in a process of its own."""
