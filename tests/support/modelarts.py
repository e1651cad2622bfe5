"""Polls a simulated ModelArts project into a rig."""

import json

from agent.seam.collectors import PollContext
from tests.support.rig import Rig, make_source
from tests.support.samples import SAMPLES


def sample(name):
    return json.loads((SAMPLES / "modelarts" / f"{name}.json").read_text())


class PollingRig(Rig):
    def __init__(self, service, folder, **settings):
        self._settings = {**service.source(folder), "watch": [], **settings}
        del self._settings["type"]
        if "token_file" in settings:
            del self._settings["access_key_file"], self._settings["secret_key_file"]
        super().__init__(make_source("modelarts", **self._settings), state=folder / "state.db")

    def restart(self):
        self.source = make_source("modelarts", **self._settings)
        super().restart()

    async def poll(self, *names):
        for name in names or ("jobs",):
            self.now += 1
            (poller,) = (poller for poller in self.source.pollers if poller.name == name)
            cursors = self.engine.snapshot.cursors[self.source.name]
            self.apply(await poller.poll(PollContext(self.now, self.jobs, cursors)), completes=name)
