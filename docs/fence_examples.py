"""A Griffe extension for the reference: Markdown would take a docstring's `>>>` example for a quotation."""

import re

import griffe

_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub("```pycon\n\\g<0>\n```", obj.docstring.value)
