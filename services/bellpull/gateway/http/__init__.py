"""The HTTP server: what every request passes, and a folder for each API dialect."""
