"""Snowflake Cortex Training: its downloaded logs."""

from agent.seam.source import Platform
from agent.sources.cortex.execution_log import EXECUTION_LOG
from agent.sources.cortex.settings import CortexSettings

PLATFORM = Platform(
    name="cortex",
    settings_type=CortexSettings,
    operations=("create-job", "fwd-bwd", "step", "save-checkpoint", "generate", "destroy-job"),
    formats=(EXECUTION_LOG,),
)
