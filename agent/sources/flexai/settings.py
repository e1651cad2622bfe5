from agent.collect.plugin.settings import Command, SourceSettings, Text, argv_of
from agent.sources.flexai.replies import is_name


class FlexaiSettings(SourceSettings, frozen=True, kw_only=True, tag="flexai"):
    command: Command = "flexai"
    jobs: tuple[Text, ...] = ()  # follow these names, and never ask for the list

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.watch:
            raise ValueError("`watch` does not apply: FlexAI has no files to read")
        for name in self.jobs:
            if not is_name(name):
                raise ValueError(
                    f"`jobs` has {name!r}, but a name is 3 to 63 letters, digits, '-' or '_', "
                    "and begins and ends with a letter or digit"
                )

    @property
    def argv(self) -> tuple[str, ...]:
        return argv_of(self.command)
