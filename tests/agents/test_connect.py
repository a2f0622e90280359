import asyncio

from orchestrator.agents.connect import http_client


async def test_a_server_that_drops_an_idle_connection_just_as_it_is_reused_fails_no_request(scratch):
    async def answer_once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        await reader.read(1)
        writer.close()

    async with (
        await asyncio.start_unix_server(answer_once, scratch / "s"),
        http_client(scratch / "s") as http,
    ):
        assert [(await http.get("http://service/")).status_code for _ in range(2)] == [204, 204]
