"""Griffe extensions that prepare the docstrings for the reference."""

import re
from collections.abc import Iterator

import griffe

_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)

_EVERYWHERE = {
    "backend": 'Force a kernel backend, such as `"cpu"` or `"xla"`. By default the library chooses.',
    "rngs": "The random streams from which the initial weights are drawn.",
}


class FenceExamples(griffe.Extension):
    """Marks a `>>>` example as code, since Markdown would take it for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub("```pycon\n\\g<0>\n```", obj.docstring.value)


class ShareArguments(griffe.Extension):
    """Gives each function one table of its arguments, so that a shared argument is described only once.

    An argument that the function's own `Args:` leave out takes its description from the method that it overrides,
    from the `Args:` of its module's docstring, or from `_EVERYWHERE`.
    """

    def on_function(self, *, func: griffe.Function, **kwargs: object) -> None:
        owner = func.parent if func.name == "__init__" else func
        if owner is None or owner.docstring is None:
            return
        known = _EVERYWHERE | descriptions(func.module)
        for source in [*_overridden(func), owner, func]:
            known |= descriptions(source)
        rows = [_row(parameter, known[parameter.name]) for parameter in func.parameters if parameter.name in known]
        for source in (owner, func):
            if source.docstring:
                source.docstring.parsed = [x for x in source.docstring.parsed if not _is_table(x)]
        if rows:
            sections = owner.docstring.parsed
            is_prose = [isinstance(x, griffe.DocstringSectionText) for x in sections]
            sections.insert([*is_prose, False].index(False), griffe.DocstringSectionParameters(rows))


def descriptions(obj: griffe.Object) -> dict[str, str]:
    """What the `Args:` of a docstring say, by name."""
    tables = filter(_is_table, obj.docstring.parsed if obj.docstring else [])
    return {row.name.lstrip("*"): row.description for table in tables for row in table.value}


def _is_table(section: griffe.DocstringSection) -> bool:
    return isinstance(section, griffe.DocstringSectionParameters)


def _overridden(method: griffe.Function) -> Iterator[griffe.Object]:
    """The methods of this name in the base classes, the most distant first."""
    bases = method.parent.mro() if isinstance(method.parent, griffe.Class) else []
    return (base[method.name] for base in reversed(bases) if method.name in base.members)


def _row(parameter: griffe.Parameter, description: str) -> griffe.DocstringParameter:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    name = stars[parameter.kind] + parameter.name if parameter.kind in stars else parameter.name
    return griffe.DocstringParameter(name, description=description)
