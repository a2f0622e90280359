"""The agents: each gets a prompt and a sandbox, and reaches its model through the gateway."""
