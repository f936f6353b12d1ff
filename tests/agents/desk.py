"""An MCP server for the agents to use. It runs in their virtual environment."""

import base64
import uuid

from mcp.server.mcpserver import Image, MCPServer
from pydantic import BaseModel

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)

server = MCPServer("desk")


class Room(BaseModel):
    floor: int
    wing: str | None = None


@server.tool()
def bell(room: Room) -> str:
    """Finds a room's bell."""
    return f"The bell is number {room.floor * 111}."


@server.tool()
def photo() -> Image:
    """Takes a picture of the bell."""
    return Image(data=base64.b64decode(PIXEL), format="png")


@server.tool()
def ledger(entries: int) -> str:
    """Reads on in the ledger."""
    # Hexadecimal takes nearly a token for each byte, and the agents reckon with one for four.
    return " ".join(uuid.uuid4().hex for _ in range(entries)) + " The ledger goes on."


if __name__ == "__main__":
    server.run()
