"""The platforms. Each is one folder here, and one entry below."""

from agent.sources import cerebras, cortex

PLATFORMS = (
    cerebras.PLATFORM,
    cortex.PLATFORM,
)
