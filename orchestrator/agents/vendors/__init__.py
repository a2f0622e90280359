"""The vendors' own agents. Each has an adapter, which turns an entry into a command, variables and files."""

from orchestrator.agents.vendors.adapter import Adapter
from orchestrator.agents.vendors.claude_code import ClaudeCode
from orchestrator.agents.vendors.codex import Codex
from orchestrator.agents.vendors.kimi_code import KimiCode
from orchestrator.agents.vendors.qwen_code import QwenCode

__all__ = ["ADAPTERS", "Adapter"]

ADAPTERS: dict[str, Adapter] = {each.name: each for each in (ClaudeCode(), Codex(), QwenCode(), KimiCode())}
