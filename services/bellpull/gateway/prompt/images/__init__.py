"""The images in a chat, from their URLs to the tiles that an engine takes."""
