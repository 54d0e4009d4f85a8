"""Griffe extensions that prepare the docstrings for the reference."""

import re
from collections.abc import Iterable, Iterator

import griffe

_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)

_EVERYWHERE = {
    "backend": 'Force a kernel backend, such as `"cpu"` or `"xla"`. By default the library chooses.',
    "rngs": "The random streams from which the initial weights are drawn.",
}

_List = griffe.DocstringSectionParameters | griffe.DocstringSectionAttributes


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


class ListArguments(griffe.Extension):
    """Gives each function and class one list of its arguments, and each class one list of its other attributes.

    An argument that the function's own `Args:` leave out takes its description from the method that it overrides,
    from the `Args:` of its module's docstring, or from `_EVERYWHERE`. So a shared argument is described only once.
    """

    def on_package(self, *, pkg: griffe.Module, **kwargs: object) -> None:
        objects = list(_walk(pkg))
        for obj in objects:
            if isinstance(obj, griffe.Function) and obj.name != "__init__":
                _inherit_docstring(obj)
        # Every list is made before any object changes, because one may draw on another's docstring or attributes.
        lists = [(obj, _lists(obj)) for obj in objects]
        for obj, sections in lists:
            _replace_lists(obj, sections)
            if isinstance(obj, griffe.Class):
                for name in _own_attributes(obj):
                    del obj.members[name]


def _walk(obj: griffe.Object) -> Iterator[griffe.Object]:
    yield obj
    for member in obj.members.values():
        if isinstance(member, griffe.Object):
            yield from _walk(member)


def _lists(obj: griffe.Object) -> list[griffe.DocstringSection]:
    if isinstance(obj, griffe.Class):
        return _class_lists(obj)
    if isinstance(obj, griffe.Function) and obj.name != "__init__":
        return _argument_list(obj.parameters, _described_arguments([*_overridden(obj), obj]))
    return []


def _class_lists(cls: griffe.Class) -> list[griffe.DocstringSection]:
    """A field that the constructor takes stands among the arguments, and not again among the attributes."""
    fields = _described_attributes(cls)
    arguments = _described_arguments(_lineage(cls)) | fields | _described(cls)
    if "__init__" in cls.members:
        arguments |= _described(cls["__init__"])
    others = [x for name, x in _attributes(cls).items() if name not in cls.parameters and not name.startswith("_")]
    return _argument_list(cls.parameters, arguments) + _attribute_list(others, fields)


def _described_arguments(sources: Iterable[griffe.Object]) -> dict[str, str]:
    """What these objects and their modules say about arguments. A later one overrides an earlier."""
    known = dict(_EVERYWHERE)
    for source in sources:
        known |= _described(source.module) | _described(source)
    return known


def _attributes(cls: griffe.Class) -> dict[str, griffe.Attribute]:
    """Its own and the inherited ones, in the order of the source."""
    return {name: x for base in _lineage(cls) for name, x in _own_attributes(base).items()}


def _own_attributes(cls: griffe.Class) -> dict[str, griffe.Attribute]:
    return {name: x for name, x in cls.members.items() if isinstance(x, griffe.Attribute)}


def _lineage(cls: griffe.Class) -> list[griffe.Class]:
    """The class, after its bases."""
    return [*reversed(cls.mro()), cls]


def _described_attributes(cls: griffe.Class) -> dict[str, str]:
    """What each attribute's own docstring says, or the `Attributes:` of its class."""
    known: dict[str, str] = {}
    for base in _lineage(cls):
        known |= {name: x.docstring.value for name, x in _own_attributes(base).items() if x.docstring}
        known |= _described(base, griffe.DocstringSectionAttributes)
    return known


def _described(obj: griffe.Object, kind: type[_List] = griffe.DocstringSectionParameters) -> dict[str, str]:
    """What a docstring's `Args:`, or its lists of another kind, say about each name."""
    sections = obj.docstring.parsed if obj.docstring else []
    return {row.name.lstrip("*"): row.description for rows in sections if isinstance(rows, kind) for row in rows.value}


def _argument_list(parameters: griffe.Parameters, known: dict[str, str]) -> list[griffe.DocstringSection]:
    rows = [_argument_row(parameter, known[parameter.name]) for parameter in parameters if parameter.name in known]
    return [griffe.DocstringSectionParameters(rows)] if rows else []


def _argument_row(parameter: griffe.Parameter, description: str) -> griffe.DocstringParameter:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    if parameter.kind in stars:
        return griffe.DocstringParameter(stars[parameter.kind] + parameter.name, description=description)
    return griffe.DocstringParameter(
        parameter.name, description=description, annotation=parameter.annotation, value=parameter.default
    )


def _attribute_list(attributes: list[griffe.Attribute], known: dict[str, str]) -> list[griffe.DocstringSection]:
    lines = []
    for attribute in attributes:
        annotation = f" (`{attribute.annotation}`)" if attribute.annotation else ""
        description = " &ndash; " + " ".join(known[attribute.name].split()) if attribute.name in known else ""
        lines.append(f"- **`{attribute.name}`**{annotation}{description}")
    return [griffe.DocstringSectionText("**Attributes:**\n\n" + "\n".join(lines))] if lines else []


def _replace_lists(obj: griffe.Object, lists: list[griffe.DocstringSection]) -> None:
    """Put `lists` after the opening text, in place of those that the docstring has."""
    if obj.docstring:
        sections = [section for section in obj.docstring.parsed if not isinstance(section, _List)]
        obj.docstring.parsed = sections[:1] + lists + sections[1:]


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
