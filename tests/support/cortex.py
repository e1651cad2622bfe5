"""Polls a simulated Cortex Training service into a rig."""

import ssl

import trustme

from agent.seam.collectors import PollContext
from tests.support.rig import Rig, make_source
from traintrace.demo.cortex_service import CortexService


class PollingRig(Rig):
    def __init__(self, service, folder, **settings):
        self.config = service.write_config(folder / "cortex.json")
        self._settings = {"config_file": str(self.config), "watch": [], **settings}
        super().__init__(make_source("cortex", **self._settings), state=folder / "state.db")

    def restart(self):
        self.source = make_source("cortex", **self._settings)
        super().restart()

    @property
    def cursors(self):
        return self.engine.snapshot.cursors[self.source.name]

    async def poll(self, *names):
        for name in names:
            self.now += 1
            (poller,) = (poller for poller in self.source.pollers if poller.name == name)
            batch = await poller.poll(PollContext(self.now, self.jobs, self.cursors))
            self.apply(batch, completes=name)
        return batch


def secure_service(folder):
    """Give a service that speaks TLS and demands its token, and the file of its private CA."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return CortexService(tls=context, token="first-secret"), str(folder / "ca.pem")
