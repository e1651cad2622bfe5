from agent.seam.settings import SourceSettings


class CortexSettings(SourceSettings, frozen=True, kw_only=True, tag="cortex"):
    pass
