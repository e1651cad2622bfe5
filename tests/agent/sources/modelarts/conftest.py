import pytest

from traintrace.demo.modelarts_service import ModelArtsService


@pytest.fixture
def service(monkeypatch):
    for name in ("AK", "SK", "SECURITY_TOKEN"):
        monkeypatch.delenv(f"HUAWEICLOUD_SDK_{name}", raising=False)
    with ModelArtsService("CANARY-AK", "CANARY-SK") as service:
        yield service
