"""The site's map of users: the names that are one person's, and that person's team.

Names are always stored as the platform gave them. The map is applied when they are read,
so a change to it also holds for the past.
"""

import os
import pwd
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

TEAM = "team"


class Owner(NamedTuple):
    user: str | None = None
    team: str | None = None


class User(Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of the `[users]` table."""

    team: str = ""
    aliases: tuple[str, ...] = ()


class Users:
    def __init__(self, entries: Mapping[str, User] | None = None) -> None:
        """Raises `ValueError` if a name is empty, or stands for two people."""
        self._owners: dict[str, Owner] = {}
        for name, entry in (entries or {}).items():
            for spelling in (name, *entry.aliases):
                if not spelling.strip():
                    raise ValueError(f"users: {name!r} has an empty name or alias")
                known = self._owners.setdefault(
                    spelling.casefold(), Owner(name, entry.team or None)
                )
                if known.user != name:
                    raise ValueError(f"users: {spelling!r} names both {known.user!r} and {name!r}")
        self.has_teams = any(owner.team for owner in self._owners.values())

    def owner(self, user: str | None, team: str | None = None) -> Owner:
        """Apply the map to what a platform says. A job's own team wins over its user's."""
        known = self._owners.get(user.casefold()) if user else None
        return Owner(known.user, team or known.team) if known else Owner(user, team)

    def name(self, user: str) -> str:
        return self.owner(user).user or user

    def same(self, one: str, other: str | None) -> bool:
        """Say whether two names are one person's, as a filter should."""
        return self.name(one).casefold() == self.name(other or "").casefold()


def without_team(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key.lower() != TEAM}


def team_in(labels: Mapping[str, str] | None) -> str | None:
    """Give a job's own team, however its label is capitalised."""
    if not labels:
        return None
    return labels.get(TEAM) or next((v for k, v in labels.items() if v and k.lower() == TEAM), None)


def own_account() -> str:
    """Give the name of the account that runs us, or its number if it has none."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
