"""Polls a simulated ModelArts project into a rig."""

import json

from tests.support import rig
from tests.support.samples import SAMPLES


def sample(name):
    return json.loads((SAMPLES / "modelarts" / f"{name}.json").read_text())


class PollingRig(rig.PollingRig):
    def __init__(self, service, folder, **settings):
        settings = {**service.source(folder), **settings}
        del settings["type"]
        if "token_file" in settings:
            del settings["access_key_file"], settings["secret_key_file"]
        super().__init__("modelarts", folder, settings)
