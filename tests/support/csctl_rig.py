"""Runs a Cerebras source's pollers into a rig, one poll at a time."""

from agent.seam.collectors import PollContext


async def poll(rig, collector="jobs"):
    poller = next(poller for poller in rig.source.pollers if poller.name == collector)
    cursors = rig.engine.snapshot.cursors[rig.source.name]
    rig.apply(await poller.poll(PollContext(rig.now, rig.jobs, cursors)), completes=collector)
