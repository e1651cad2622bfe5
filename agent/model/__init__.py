"""The platform-neutral vocabulary that every other layer speaks."""
