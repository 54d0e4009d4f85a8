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


class CommentsAsDocstrings(griffe.Extension):
    """Shows the comment at the end of a field's line as that field's description."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **kwargs: object) -> None:
        _, _, comment = "".join(attr.lines[-1:]).partition("  # ")
        if attr.docstring is None and comment and not comment.startswith(("type:", "noqa")):
            attr.docstring = griffe.Docstring(comment, parent=attr)


class ShareArguments(griffe.Extension):
    """Gives each function one table of its arguments, so that a shared argument is described only once.

    An argument that the function's own `Args:` leave out takes its description from the method that it overrides,
    from the `Args:` of its module's docstring, or from `_EVERYWHERE`.
    """

    def on_module(self, *, mod: griffe.Module, **kwargs: object) -> None:
        _drop_table(mod)

    def on_function(self, *, func: griffe.Function, **kwargs: object) -> None:
        if func.name != "__init__":
            _inherit_docstring(func)
        owner = func.parent if func.name == "__init__" else func
        if owner is None or owner.docstring is None:
            return
        known = dict(_EVERYWHERE)
        for source in [*_overridden(func), owner]:
            known |= _shared(source.module) | descriptions(source)
        known |= descriptions(func)
        rows = [_row(parameter, known[parameter.name]) for parameter in func.parameters if parameter.name in known]
        _drop_table(owner)
        _drop_table(func)
        if rows:
            sections = owner.docstring.parsed
            is_prose = [isinstance(x, griffe.DocstringSectionText) for x in sections]
            sections.insert([*is_prose, False].index(False), griffe.DocstringSectionParameters(rows))


def descriptions(obj: griffe.Object) -> dict[str, str]:
    """What the `Args:` of a docstring say, by name."""
    return _by_name(obj.docstring.parsed if obj.docstring else [])


def _shared(module: griffe.Module) -> dict[str, str]:
    """The module's `Args:`, parsed anew because its own page leaves them out."""
    return _by_name(module.docstring.parse("google", warnings=False) if module.docstring else [])


def _by_name(sections: list[griffe.DocstringSection]) -> dict[str, str]:
    return {row.name.lstrip("*"): row.description for table in filter(_is_table, sections) for row in table.value}


def _drop_table(obj: griffe.Object) -> None:
    if obj.docstring:
        obj.docstring.parsed = [section for section in obj.docstring.parsed if not _is_table(section)]


def _is_table(section: griffe.DocstringSection) -> bool:
    return isinstance(section, griffe.DocstringSectionParameters)


def _overridden(method: griffe.Function) -> Iterator[griffe.Object]:
    """The methods of this name in the base classes, the most distant first."""
    bases = method.parent.mro() if isinstance(method.parent, griffe.Class) else []
    return (base[method.name] for base in reversed(bases) if method.name in base.members)


def _inherit_docstring(method: griffe.Function) -> None:
    inherited = [base.docstring for base in _overridden(method) if base.docstring]
    if method.docstring is None and inherited:
        nearest = inherited[-1]
        method.docstring = griffe.Docstring(
            nearest.value, parent=method, parser=nearest.parser, parser_options=nearest.parser_options
        )


def _row(parameter: griffe.Parameter, description: str) -> griffe.DocstringParameter:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    name = stars[parameter.kind] + parameter.name if parameter.kind in stars else parameter.name
    return griffe.DocstringParameter(name, description=description)
