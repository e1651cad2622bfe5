"""The platforms. Each is one folder here, and one entry below."""

from agent.sources import cerebras, cortex, flexai, modelarts

PLATFORMS = (
    cerebras.PLATFORM,
    cortex.PLATFORM,
    flexai.PLATFORM,
    modelarts.PLATFORM,
)
