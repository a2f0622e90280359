import asyncio
import json
import os
from pathlib import Path

from mcp import Client


async def main():
    async with Client(json.loads(os.environ["ATTEMPT_MCP"])["desk"]) as desk:

        async def ask(name, **arguments):
            return (await desk.call_tool(name, arguments)).content[0].text

        due = []
        for key, loan in json.loads(await ask("list_loans", member="M-208")).items():
            if loan["extensions"] >= 2 or json.loads(await ask("list_holds", tool=loan["tool"])):
                due.append(key)
            else:
                await ask("extend_loan", loan=key)
    Path("output/due.json").write_text(json.dumps(due))


asyncio.run(main())
