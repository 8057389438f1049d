"""An OpenAI-compatible HTTP server. Start at `server.Server`, which needs the `serve` extra."""
