from agent.seam.settings import Duration, SourceSettings, Text


class CerebrasSettings(SourceSettings, frozen=True, kw_only=True, tag="cerebras"):
    csctl: tuple[Text, ...] = ()  # the command and its global flags; empty means no polling
    full_listing_interval: Duration = Duration.parse("10m")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("full_listing_interval")
