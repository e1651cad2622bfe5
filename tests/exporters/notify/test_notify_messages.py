"""What reaches each kind of service, through real Apprise."""

import json
import logging
import re
import ssl

import pytest
import trustme
from msgspec.structs import replace

from agent.collect.plugin.settings import SettingsError
from agent.model.events import JobEvent
from agent.model.observations import Failure
from agent.model.states import FailureReason, State
from agent.model.users import Users
from exporters.notify.receivers import open_audience
from exporters.notify.settings import NotifySettings
from exporters.views.redaction import redacted
from exporters.views.words.messages import digest_of, message_of
from tests.support import REPOSITORY
from tests.support.inboxes import http_inbox, smtp_inbox

HOSTILE = "<!channel> @all <at>bo</at> [a](http://x.test) www.x.test\r\nBcc: e@x.test"
BASE_URL = "https://agent.example/tt"
FAILED = JobEvent(
    "failed",
    1_800_000_000,
    "cerebras",
    "wsjob-a",
    State.FAILED,
    name="llama",
    user="ada",
    attempt=1,
    seconds=3700,
    failure=Failure(FailureReason.OUT_OF_MEMORY, "The worker died", 137),
)
TRICKY = replace(FAILED, name=HOSTILE, user=HOSTILE, failure=Failure(message=HOSTILE))


def receivers(tmp_path, *lines):
    (tmp_path / "urls").write_text("\n".join(lines))
    return open_audience([NotifySettings(urls_file=str(tmp_path / "urls"))], Users()).receivers


def assert_inert(text):
    text = text.replace("\\", "")
    assert "channel" in text
    assert not re.search(r"<!|<at|@all|\]\(|http://|x\.test", text)
    assert "https://agent.example/tt/jobs/cerebras/wsjob-a" in text


def test_a_message_says_who_what_why_and_where():
    message = message_of(FAILED, BASE_URL)
    assert message.title == "llama failed"
    assert message.body.splitlines() == [
        "Job wsjob-a, named llama, of ada, on cerebras, attempt 2",
        "It failed after running for 1h1m, at 2027-01-15 08:00:00 UTC.",
        "Cause: Out of memory: The worker died (exit code 137)",
        "https://agent.example/tt/jobs/cerebras/wsjob-a",
    ]


def test_hidden_log_text_stays_out_of_messages():
    hidden = redacted(FAILED)
    for message in (message_of(hidden, None), digest_of([hidden] * 4, None, 1000)):
        assert "exit code 137" in message.body
        assert "died" not in message.body


@pytest.mark.parametrize(
    "url",
    [
        "json://{}/hook",
        "ntfy://{}/topic?mode=private",
        "mmost://{}/abcdef0123456789abcdef0123",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ?format=markdown",
    ],
)
def test_a_name_pings_nobody_and_links_to_nothing(tmp_path, url):
    with http_inbox() as inbox:
        (receiver,) = receivers(tmp_path, url.format(inbox.address))
        if url.startswith("slack"):  # its URL cannot name a host
            receiver.service.webhook_url = f"http://{inbox.address}"
        assert receiver.send(message_of(TRICKY, BASE_URL)) is None
    assert_inert(json.dumps(inbox.accepted, ensure_ascii=False))


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_teams_gets_no_mention_and_a_digest_that_fits(tmp_path):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    events = [replace(FAILED, kind="started", job_id=f"j-{n}") for n in range(1999)]
    with http_inbox(tls) as inbox:
        (receiver,) = receivers(tmp_path, f"workflow://{inbox.address}/flow/sig?verify=no")
        assert receiver.send(message_of(replace(TRICKY, user="ada"), BASE_URL)) is None
        assert receiver.send(digest_of([*events, FAILED], BASE_URL, receiver.longest_body)) is None
    single, digest = (body["attachments"][0]["content"] for body in inbox.accepted)
    assert "entities" not in single["msteams"]
    assert_inert(json.dumps(single["body"], ensure_ascii=False))
    title, body = (block["text"].replace("\\", "") for block in digest["body"])
    _, first, *others, last = body.splitlines()
    assert title == "2000 jobs: 1 failed, 1999 started"
    assert first.startswith("wsjob-a (llama, ada) failed")
    assert last == f"And {1999 - len(others)} more: https://agent.example/tt/?user=ada"


@pytest.mark.parametrize("name", [HOSTILE, "=?utf-8?q?a=0ABcc:_e?="])
def test_a_name_adds_no_header_to_a_mail(tmp_path, name):
    with smtp_inbox() as (url, mails):
        (receiver,) = receivers(tmp_path, url)
        assert receiver.send(message_of(replace(TRICKY, name=name), BASE_URL)) is None
    ((recipients, mail),) = mails
    assert (recipients, mail["Bcc"]) == (["ada@example.test"], None)
    assert "\n" not in mail["Subject"]
    assert_inert(mail.get_body().get_content())


def test_no_error_quotes_a_url(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    with pytest.raises(SettingsError, match=r"notify\[0\] line 3 .* json://") as refusal:
        receivers(tmp_path, "# ours", "", "https://127.0.0.1/s3cret")
    with http_inbox() as inbox:
        (receiver,) = receivers(tmp_path, f"json://{inbox.address}/s3cret")
        inbox.status = 500
        assert receiver.send(message_of(FAILED, BASE_URL)) == "it answered 500"
    assert receiver.send(message_of(FAILED, BASE_URL)) == "it could not be reached"
    assert "s3cret" not in f"{refusal.value} {receiver!r} {capsys.readouterr()}"


def test_a_receiver_keeps_its_key_through_a_new_password_and_is_opened_once(tmp_path):
    old, new, other = "json://a:one@127.0.0.1/x", "json://a:two@127.0.0.1/x", "json://127.0.0.1/y"
    (before,) = receivers(tmp_path, old, old)
    assert receivers(tmp_path, other, new)[1].key == before.key
    assert len({receiver.key for receiver in receivers(tmp_path, old, new, other)}) == 3


@pytest.mark.parametrize(("most_bytes", "listed"), [(4096, True), (200, False)])
def test_a_digest_reaches_ntfy_whatever_its_size_limit(tmp_path, most_bytes, listed):
    wide = replace(FAILED, name="語" * 80, failure=Failure(message="語" * 200))
    events = [replace(wide, job_id=f"j-{n}") for n in range(50)]
    with http_inbox() as inbox:
        inbox.most_bytes = most_bytes
        (receiver,) = receivers(tmp_path, f"ntfy://{inbox.address}/topic?mode=private")
        assert receiver.send(digest_of(events, BASE_URL, receiver.longest_body)) is None
    (sent,) = inbox.accepted
    assert (sent["title"], "j-0" in sent["message"]) == ("50 jobs: 50 failed", listed)
    assert sent["message"].endswith("https://agent.example/tt/?user=ada")


def test_the_manuals_teams_url_keeps_the_route_that_teams_gave(tmp_path):
    manual = (REPOSITORY / "docs/notifications.md").read_text()
    (url,) = re.findall(r"(?m)^https://\S+powerplatform\S+$", manual)
    (receiver,) = receivers(tmp_path, url)
    assert (receiver.service.power_automate, receiver.service.signature) == (True, "SIGNATURE")
