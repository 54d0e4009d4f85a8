"""Text from a model or a user on its way to a terminal."""

import re


def printable(value: object) -> str:
    """One line of plain text, in which whatever a terminal would act on is escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def harmless(text: str) -> str:
    """Control characters that a terminal would act on become U+FFFD. Tabs and line feeds stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
