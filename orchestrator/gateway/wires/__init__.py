"""One module for each API that the gateway speaks."""

from orchestrator.gateway.wires.base import Wire
from orchestrator.gateway.wires.chat import Chat
from orchestrator.gateway.wires.messages import Messages
from orchestrator.gateway.wires.responses import Responses

WIRES: dict[str, Wire] = {wire.name: wire for wire in (Messages(), Responses(), Chat())}
