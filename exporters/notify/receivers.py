"""Opens the receivers that the URL files name, and sends through Apprise. No URL leaves here."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agent.collect.plugin.settings import SettingsError
from agent.model.events import Subscription
from agent.model.users import Users
from agent.readers.secret_files import secret_lines
from exporters.notify.settings import NotifySettings
from exporters.views.words.messages import Message

if TYPE_CHECKING:
    from apprise import NotifyBase

# Apprise waits 4 s. A receiver that answers later has the message, and would get it again.
_ANSWER_SECONDS = 60.0
_CHATTY_LIBRARIES = ("apprise", "urllib3", "requests_oauthlib", "oauthlib")  # they log URLs
_LONGEST_BODY = 4096  # ntfy's limit in bytes, which Apprise overstates
_REFUSED_CONTENT = ("it answered 400", "it answered 413", "it answered 422")
_STATUS = re.compile(r"\berror=(\d{3})\b")


@dataclass(frozen=True, slots=True)
class Receiver:
    key: str
    name: str  # for people, such as "notify[0] line 2 (Slack)"
    gather_for: float
    url: str = field(repr=False)
    service: "NotifyBase" = field(repr=False, compare=False)

    @property
    def longest_body(self) -> int:
        service = self.service
        titled = service.title_maxlen > 0 and not service.overflow_amalgamate_title
        return min(int(service.body_maxlen), _LONGEST_BODY) - (0 if titled else 250)

    def send(self, message: Message) -> str | None:
        """Block until it is sent, or else give the cause.

        A message that is refused for its content goes again in its shortest form. The same text
        would be refused for ever, and hold up every later event.
        """
        fault = self._send(message)
        return self._send(message.shortest()) if fault in _REFUSED_CONTENT else fault

    def _send(self, message: Message) -> str | None:
        import apprise

        sender = apprise.Apprise(self.service, asset=self.service.asset)
        result = sender.notify(
            message.body, message.title, message.tone, body_format=apprise.NotifyFormat.TEXT
        )
        if result:
            return None
        # Apprise's own words can quote the URL, or whatever the receiver answered.
        words = " ".join(entry.message for entry in result.logs())
        if status := _STATUS.search(words):
            return f"it answered {status[1]}"
        return (
            "it could not be reached" if "onnection" in words else "it did not accept the message"
        )


@dataclass(frozen=True, slots=True)
class Audience:
    receivers: tuple[Receiver, ...] = ()
    subscriptions: tuple[Subscription, ...] = ()


def open_audience(tables: Sequence[NotifySettings], users: Users) -> Audience:
    """This contacts nobody. Raises `SettingsError`."""
    receivers: dict[str, Receiver] = {}
    alike: Counter[str] = Counter()
    subscriptions = []
    for index, table in enumerate(tables):
        names = frozenset(users.name(user).casefold() for user in table.users)
        if not (urls := secret_lines(table.urls_file, f"notify[{index}].urls_file")):
            raise SettingsError(f"notify[{index}].urls_file: {table.urls_file} holds no URL")
        for number, url in urls:
            if url not in receivers:
                place = f"notify[{index}] line {number}"
                service = _service(url, place)
                # The key leaves the password out, so waiting events outlive a change of it.
                masked = service.url(privacy=True).partition("?")[0]
                alike[masked] += 1
                key = hashlib.sha256(f"{alike[masked]} {masked}".encode()).hexdigest()[:16]
                name = f"{place} ({service.service_name})".replace("/", " ")
                receivers[url] = Receiver(key, name, table.gather_for, url, service)
            subscriptions.append(
                Subscription(
                    receivers[url].key, table.events, names, table.expire_after, table.causes
                )
            )
    return Audience(tuple(receivers.values()), tuple(subscriptions))


def _service(url: str, place: str) -> "NotifyBase":
    import apprise  # a fifth of a second, and 20 MB

    for name in _CHATTY_LIBRARIES:
        logger = logging.getLogger(name)
        logger.propagate, logger.handlers = False, logger.handlers or [logging.NullHandler()]
    asset = apprise.AppriseAsset(
        app_id="traintrace",
        app_desc="traintrace",
        image_url_mask="",
        image_url_logo="",
        async_mode=False,
        service_timeout=0,
    )
    try:
        service = apprise.Apprise.instantiate(url, asset=asset)
    except Exception:  # noqa: BLE001 - each service parses its own URLs, and its error may quote one
        service = None
    if service is None:
        hint = "; for a plain webhook, write json:// or jsons://" * url.startswith("http")
        raise SettingsError(f"{place} of its urls_file is not a URL that Apprise accepts{hint}")
    if "rto=" not in url:
        service.socket_read_timeout = _ANSWER_SECONDS
    return service
