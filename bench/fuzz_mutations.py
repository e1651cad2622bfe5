"""Changes an input's values and leaves its syntax whole, which byte flips rarely do."""

import json
import math
import re

_NUMBERS = (
    *(0, -1, 1, 0.5, 2**31, 2**53, -(2**53), 2**63, 2**64, -(2**63) - 1, 10**400),
    *(1e308, -1e308, 5e-324, math.nan, math.inf, -math.inf, 31536000, 7258118399),
)
_TEXTS = (
    *("", " ", "\0", "\ud800", "a\udcffb", '"\\\n', "\x1b[31m", "İß", "²", "٣", "\u2028", "%s{0}"),
    *("x" * 300, "9" * 5000, "..", "/", ":", "a:b:c", "NaN", "-inf", "1e999", "http://[", "m"),
)
_TIMES = (
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1970-01-01T00:00:00Z"),
    *("1971-01-01T00:00:00Z", "2199-12-31T23:59:59Z", "2026-02-30T25:61:61Z"),
    *("0001-01-01 00:00:00", "9999-12-31 23:59:59", "2026-03-02 02:10:00.25 +0000 UTC"),
)
_ODD = (*_NUMBERS, *_TEXTS, *_TIMES, None, True, False, [], {}, [None], [[]], [{}], {"": {}})
_TOKEN = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d|\d+(?:\.\d+)?|[^\W\d][\w-]*")


def mutate(data, chance):
    text = data.decode(errors="replace")
    for _ in range(chance.randint(1, 3)):
        text = _mutate_text(text, chance)
    return text.encode(errors="replace")


def _mutate_text(text, chance):
    if mutated := _mutate_json(text, chance):
        return mutated
    lines = text.split("\n")
    index = chance.randrange(len(lines))
    if chance.random() < 0.2:
        lines.insert(index, lines.pop() if chance.random() < 0.3 else chance.choice(lines))
    else:
        lines[index] = _mutate_json(lines[index], chance) or _swap_token(lines[index], chance)
    return "\n".join(lines)


def _swap_token(line, chance):
    tokens = list(_TOKEN.finditer(line))
    if not tokens:
        return line
    token = chance.choice(tokens)
    odd = chance.choice(_TIMES if ":" in token[0] else _ODD)
    # The padding keeps a table's columns in line.
    word = str(odd).ljust(chance.choice((0, len(token[0]))))
    return line[: token.start()] + word + line[token.end() :]


def _mutate_json(text, chance):
    """Change the JSON that the text ends with, or give None if there is none."""
    start = 0 if text.startswith("[") else max(text.find("{"), 0)
    try:
        root = [json.loads(text[start:])]
        places = list(_places(root))
        if chance.random() < 0.3:
            _change_many(places, chance)
        else:
            _change(*chance.choice(places), places, chance)
        return text[:start] + json.dumps(root[0])
    except (ValueError, RecursionError, IndexError):
        return None


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _change_many(places, chance):
    """A run through the engine is slow, so try one odd value in many fields at once."""
    kind, odd = chance.choice(((int | float, _NUMBERS), (str, _TEXTS), (str, _TIMES)))
    value = chance.choice(odd)
    for holder, key in places:
        if isinstance(holder[key], kind) and chance.random() < 0.3:
            holder[key] = value


def _change(holder, key, places, chance):
    value, roll = holder[key], chance.random()
    if roll < 0.1:
        del holder[key]
    elif roll < 0.2 and isinstance(holder, list):
        holder.append(value)
    elif roll < 0.2:
        holder[chance.choice((*_TEXTS, key.upper(), key + " "))] = value
    elif roll < 0.3:
        other, other_key = chance.choice(places)
        holder[key] = json.loads(json.dumps(other[other_key]))
    elif roll < 0.6 and isinstance(value, str):
        holder[key] = _mutate_text(value, chance)
    elif roll < 0.7 and isinstance(value, int | float):
        holder[key] = chance.choice(_NUMBERS)
    else:
        holder[key] = chance.choice(_ODD)
