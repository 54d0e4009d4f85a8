"""A model's text on its way to a terminal."""

import re


def harmless(text: str) -> str:
    """Control characters that a terminal would act on become U+FFFD. Tabs and line feeds stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
