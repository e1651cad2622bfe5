"""Polls a simulated Cortex Training service into a rig."""

import ssl

import trustme

from tests.support import rig
from traintrace.demo.cortex_service import CortexService


class PollingRig(rig.PollingRig):
    def __init__(self, service, folder, **settings):
        self.config = service.write_config(folder / "cortex.json")
        super().__init__("cortex", folder, {"config_file": str(self.config), **settings})


def secure_service(folder):
    """Give a service that speaks TLS and demands its token, and the file of its private CA."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return CortexService(tls=context, token="first-secret"), str(folder / "ca.pem")
