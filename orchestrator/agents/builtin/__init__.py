"""Our own agent. Its loop runs in the runner; its tools act only in the sandbox."""
