"""Reach other people's MCP servers, through the official SDK."""
